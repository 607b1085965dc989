// Reductions and searches over the threads of a block. No result depends on timing.

#include "core/shared.cuh"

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

INLINE int block_min(int x) { return warp_min(across_warps(warp_min(x), kIntMax)); }
INLINE float block_min(float x) { return from_order_key(block_min(order_key(x))); }
INLINE float block_max(float x) { return from_order_key(~block_min(~order_key(x))); }

// Any thread: adds one term for each warp, in the order of `warp_sum`.
INLINE float sum_of_warps(const float* terms) {
  static_assert(kWarps == 16);
  struct alignas(16) Terms {
    float of[kWarps];
  };
  const float* x = reinterpret_cast<const Terms*>(terms)->of;
  auto quarter = [&](int i) { return (x[i] + x[i + 8]) + (x[i + 4] + x[i + 12]); };
  return (quarter(0) + quarter(2)) + (quarter(1) + quarter(3));
}

INLINE float block_sum(float x) {
  float* partial = reinterpret_cast<float*>(shared().partial);
  x = warp_sum(x);
  if (lane() == 0) partial[warp()] = x;
  __syncthreads();
  x = sum_of_warps(partial);
  __syncthreads();
  return x;
}
INLINE int block_sum(int x) { return warp_count(across_warps(warp_count(x), 0)); }
INLINE double block_sum(double x) { return warp_sum(across_warps(warp_sum(x), 0.0)); }

// The outcome of `pick`, for one thread.
struct Pick {
  bool mine;   // for exactly one thread, unless the total is 0
  Fixed rest;  // how far into this thread's term the point lies
  Fixed total;
};

// Where `fraction` of a total lies; with `below`, the last point short of that.
INLINE Fixed point_at(double fraction, Fixed total, bool below) {
  double place = fraction * double(total);
  return min(below ? Fixed(fmax(ceil(place) - 1, 0.0)) : Fixed(place), total - 1);
}

// One whole warp: lays the lanes' terms end to end, and finds the one that holds `point_at`.
INLINE Pick warp_pick(Fixed term, double fraction, bool below = false) {
  Fixed through = warp_inclusive_sum(term), total = shuffle(through, 31);
  Fixed rest = point_at(fraction, total, below) - (through - term);
  return {rest < term, rest, total};
}

// The sums of the terms before a thread's own, and of all.
struct Prefix {
  Fixed before, total;
};

// The whole block: `then(Prefix)` over the terms of its first `threads` threads; warps beyond those
// learn nothing. The block must pass a barrier before it calls this again.
template <class Then>
INLINE auto with_prefix(Fixed term, int threads, Then then) -> decltype(then(Prefix{})) {
  Fixed* totals = shared().warp_totals;
  bool idle = warp() * 32 >= threads;
  Fixed through = 0;
  if (!idle) through = warp_inclusive_sum(term);
  if (lane() == 31) totals[warp()] = through;
  __syncthreads();
  if (idle) return {};
  // The lower half of a warp sums all warps, and the upper half the earlier ones.
  static_assert(kWarps == 16);
  Fixed sum = lane() < 16 + warp() ? totals[lane() % 16] : 0;
#pragma unroll
  for (int distance = 8; distance; distance /= 2) sum += shuffle_xor(sum, distance);
  Fixed other = shuffle_xor(sum, 16);
  return then(Prefix{(lane() < 16 ? other : sum) + through - term, lane() < 16 ? sum : other});
}

INLINE Prefix block_prefix(Fixed term) {
  return with_prefix(term, kThreads, [](Prefix prefix) { return prefix; });
}

// The whole block: `warp_pick` over the terms of its first `threads` threads.
INLINE Pick pick(Fixed term, double fraction, bool below = false, int threads = kThreads) {
  return with_prefix(term, threads, [&](Prefix prefix) -> Pick {
    Fixed rest = point_at(fraction, prefix.total, below) - prefix.before;
    return {rest < term, rest, prefix.total};
  });
}

// Any thread: which of some terms holds the point `rest`, which becomes relative to that term.
template <int N>
INLINE int place_of(const Fixed (&terms)[N], Fixed& rest, Fixed& term) {
  int place = 0;
  Fixed left = rest;
#pragma unroll
  for (int i = 0; i < N; left -= terms[i++])
    if (left < terms[i]) place = i, rest = left, term = terms[i];
  return place;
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
#pragma unroll 1
    for (int i = begin; i < stop; ++i) sum += term(i);
    double through = warp_inclusive_sum(sum), before = found.before + (through - sum);
    if (found.total < 0) {
      found.total = shuffle(through, 31);
      found.target = fraction * found.total + offset;
    }
    bool reached = strict ? before < found.target : before <= found.target;
    int owner = 31 - __clz(ballot(sum > 0 && reached));
    if (owner < 0) return {-1, 0, 0, 0, 0};
    found.index += owner * run;
    found.before = shuffle(before, owner);
    if (run == 1) {
      found.term = shuffle(sum, owner);
      return found;
    }
    end = min(found.index + run, end);
  }
}

// The whole block: what warp 0 has just found.
INLINE Found share_found() {
  __syncthreads();
  Found found = shared().found;
  __syncthreads();
  return found;
}

// The whole block, once the terms are visible to it: `warp_find` over an array of floats.
NOINLINE Found block_find(const float* terms, int stride, int n, double fraction, double offset,
                          bool strict) {
  if (warp() == 0) {
    Found found = warp_find(n, [&](int i) { return terms[i * stride]; }, fraction, offset, strict);
    if (lane() == 0) shared().found = found;
  }
  return share_found();
}
