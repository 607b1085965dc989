// A block's shared memory, and the reductions over its threads.

constexpr int kListSize = 512;  // candidates that are ranked by comparing all pairs
constexpr int kBins = 2048;
constexpr int kCoarseBins = 256;

struct alignas(8) Summary {
  float top;   // the tile's maximum
  float mass;  // see `Detail`
};

// A token and its value. As a place in the ranking, it includes all that rank at or before it.
struct Token {
  float value;
  int id;
};

// The values that the selection works on: logits, edited by some layers, then narrowed by `Kept`.
struct View {
  const Logit* logits;
  unsigned edits;
  float top;      // the maximum before any narrowing; weights are relative to it
  float scale;    // as in `Plan`
  bool narrowed;  // `Kept` removes something
  bool measured;  // `Shared::tiles` holds each tile's kept maximum and kept mass
};

// The tokens still in the running, tested in this order.
struct Kept {
  Token last;      // of top-k and top-p: all that rank after it are out
  int clipped_id;  // -1, or `last.id` if that token keeps only a part of its weight
  float clipped_value, clipped_weight;
  float floor;  // all below this value are out
  Token first;  // all that rank before it are out
};

// Where a running sum reaches a target.
struct Found {
  int index;  // -1 if all terms are 0
  double before, term, target, total;
};

struct Shared {
  Row row;
  View view;
  Kept kept;
  Found found;
  Token drawn;
  bool last_block;
  int gathered;
  double partial[kWarps];
  unsigned chosen_tiles[(kMaxTiles + 31) / 32];
  union {
    struct {
      unsigned low[kBins], high[kBins];  // halves of 64-bit sums
    } histogram;
    struct {
      long long key[kListSize];  // as gathered
      float value[kListSize];
      Token token[kListSize];  // in rank order
      float weight[kListSize];
      unsigned coarse[kCoarseBins];
    } list;
  };
  Summary tiles[kMaxTiles];
  unsigned short listed[kMaxTiles];
};
static_assert(sizeof(Shared) <= kSharedBytes);

INLINE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }

// The whole block: changes a shared variable that threads may have been reading until now.
template <class T>
INLINE void publish(T& variable, const T& value) {
  __syncthreads();
  if (threadIdx.x == 0) variable = value;
  __syncthreads();
}

// Integers that order as the floats do, with -0 below +0 and a positive NaN above everything.
INLINE int order_key(float x) {
  int bits = __float_as_int(x);
  return bits ^ (bits >> 31 & kIntMax);
}
INLINE float from_order_key(int key) { return __int_as_float(key ^ (key >> 31 & kIntMax)); }

// The reductions give every thread the same result, which does not depend on timing.
INLINE float warp_max(float x) {
  return from_order_key(__reduce_max_sync(kAllLanes, order_key(x)));
}

template <class T>
INLINE T warp_sum(T x) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
}

template <class T>
INLINE T warp_inclusive_sum(T x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    T lower = __shfl_up_sync(kAllLanes, x, distance);
    if (lane() >= distance) x += lower;
  }
  return x;
}

// The whole block: lane w of every warp receives warp w's `x`; further lanes receive `neutral`.
template <class T>
INLINE T across_warps(T x, T neutral) {
  T* partial = reinterpret_cast<T*>(shared().partial);
  if (lane() == 0) partial[warp()] = x;
  __syncthreads();
  x = lane() < kWarps ? partial[lane()] : neutral;
  __syncthreads();
  return x;
}

INLINE int block_min(int x) {
  return __reduce_min_sync(kAllLanes, across_warps(__reduce_min_sync(kAllLanes, x), kIntMax));
}
INLINE float block_min(float x) { return from_order_key(block_min(order_key(x))); }
INLINE float block_max(float x) { return from_order_key(~block_min(~order_key(x))); }

template <class T>
INLINE T block_sum(T x) {
  return warp_sum(across_warps(warp_sum(x), T(0)));
}

// One warp: among n terms >= 0, finds the last positive one whose predecessors sum to less than
// (if `strict`) or at most `fraction * total + offset`. Each round narrows the range 32-fold.
template <class Term>
INLINE Found warp_find(int n, Term term, double fraction, double offset, bool strict) {
  Found found = {0, 0, 0, 0, -1};
  for (int end = n;;) {
    int run = (end - found.index + 31) / 32 | 1;  // odd, to spread over the memory banks
    int begin = found.index + lane() * run, stop = min(begin + run, end);
    double sum = 0;
#pragma unroll 4
    for (int i = begin; i < stop; ++i) sum += term(i);
    double through = warp_inclusive_sum(sum), before = found.before + (through - sum);
    if (found.total < 0) {
      found.total = __shfl_sync(kAllLanes, through, 31);
      found.target = fraction * found.total + offset;
    }
    bool reached = strict ? before < found.target : before <= found.target;
    int owner = 31 - __clz(__ballot_sync(kAllLanes, sum > 0 && reached));
    if (owner < 0) return {-1, 0, 0, 0, 0};
    found.index += owner * run;
    found.before = __shfl_sync(kAllLanes, before, owner);
    if (run == 1) {
      found.term = __shfl_sync(kAllLanes, sum, owner);
      return found;
    }
    end = min(found.index + run, end);
  }
}

// One warp: `warp_find` over floats in shared memory, with the result in `Shared::found`.
NOINLINE void find_in_floats(int byte, int stride, int n, double fraction, double offset,
                             bool strict) {
  const float* terms = reinterpret_cast<const float*>(shared_memory + byte);
  Found found = warp_find(n, [&](int i) { return terms[i * stride]; }, fraction, offset, strict);
  if (lane() == 0) shared().found = found;
  __syncwarp();
}

INLINE int shared_offset(const void* pointer) {
  return static_cast<const char*>(pointer) - shared_memory;
}

// The whole block: what warp 0 has just found.
INLINE Found share_found() {
  __syncthreads();
  Found found = shared().found;
  __syncthreads();
  return found;
}

// The whole block, once the terms are visible to it: `warp_find` over floats in shared memory.
INLINE Found block_find(const float* terms, int stride, int n, double fraction, double offset,
                        bool strict) {
  if (warp() == 0) find_in_floats(shared_offset(terms), stride, n, fraction, offset, strict);
  return share_found();
}
