// A block's shared memory.

#include "core/row.cuh"
#include "platform/random.cuh"

constexpr int kBins = 2048;
constexpr int kCoarseBins = 256;
constexpr int kMaxQueuedSpans = 2048;  // that one round of a gather can hold
static_assert(kMaxCandidates <= kThreads && kTile <= kThreads && kCoarseBins <= kThreads);

// Each thread looks after this many consecutive tiles. Loops with constant bounds matter here: one
// block selects while the rest of the GPU waits, and each branch costs it as much as a shuffle.
constexpr int kOwn = (kMaxTiles + kThreads - 1) / kThreads;
INLINE int own_tile(int i) { return threadIdx.x * kOwn + i; }

// A weight in fixed point. Sums of these are exact, so they do not depend on their order.
using Fixed = unsigned long long;

// Orders tokens as they rank: by a score, and then by the lower id. No token's key is 0.
using Key = unsigned long long;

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
  LayerBits edits;
  float top;         // the maximum before any narrowing; weights are relative to it
  float scale;       // as in `Plan`
  bool direct;       // the logits are aligned, and no layer edits them
  bool narrowed;     // `Kept` removes something
  bool measured;     // `Shared::tiles` holds each tile's kept maximum and kept mass
  bool shortlisted;  // `Shared::shortlist` belongs to this view
  int size;          // once it is measured: how many kept tokens could be drawn, or -1
};

// The tokens still in the running, tested in this order.
struct Kept {
  Token last;      // of top-k and top-p: all that rank after it are out
  int clipped_id;  // -1, or `last.id` if that token keeps only a part of its weight
  float clipped_value, clipped_weight;
  float floor;  // all below this value are out
  Token first;  // all that rank before it are out
};

// The last token whose predecessors amount to less than a target, and what is left of the target
// for it. The id is -1 if no token was in reach.
struct Cut {
  Token token;
  float rest;
};

// The mass of the set before top-p, and top-p's cut unless that takes the general way.
struct Nucleus {
  double mass;
  Cut cut;
};

// Where a running sum reaches a target.
struct Found {
  int index;  // -1 if all terms are 0
  double before, term, target, total;
};

// See select/raw_log_probs.cuh.
struct RawSearch {
  int searched, tiles;
  float floor, top, tops[kWarps];
};

// Holds, in any order, every kept token from `floor` up. See select/shortlist.cuh.
struct Shortlist {
  int size;
  float floor;
  alignas(8) Token of[kShortlistSize ? kShortlistSize : 1];
};

// Candidates as they were gathered. The keys after the last are 0.
struct Gathered {
  alignas(16) Key key[kMaxCandidates];
  float value[kMaxCandidates];
};

// A bit for every 2^shift places at which a word may end. See layers/common/sieve.cuh.
struct Sieve {
  int first_end, shift;
  unsigned bits[1022];
};

// A row's places for what its layers report. They hold 0, and -1 for ids, until then.
struct Reports {
  long long* rank;
  float* entropy;
  int* num_kept;
  long long* kept_ids;
  int max_kept;
};

struct Shared {
  Row row;
  View view;
  Kept kept;
  RawSearch raw;
  Reports reports;
  Found found;
  Nucleus nucleus;
  Token drawn;
  float drawn_from;       // the mass of the set
  RandomBits first_bits;  // of the row's first draw
  bool scanned;           // see `scan_slot`
  bool last_block;
  int gathered, queued_spans, queued_tiles;
  float bound;
  alignas(16) double partial[kWarps];
  alignas(16) float masses[kWarps];  // see `post_mass`
  Token bests[kWarps];
  Fixed warp_totals[kWarps];
  alignas(16) unsigned coarse[kCoarseBins];  // all 0 between uses
  union {
    struct {
      alignas(16) unsigned low[kBins], high[kBins];  // halves of `Fixed` sums
    } histogram;
    unsigned short shortlisted_spans[kShortlistSize ? kShortlistSize : 1];  // their numbers
    struct : Gathered {
      int spans[kMaxQueuedSpans];
    } gathering;
    struct : Gathered {
      Token token[kMaxCandidates];  // in rank order
      float weight[kMaxCandidates];
      int by_id[kMaxCandidates];  // places in `token`, in the order of the ids
    } candidates;
    struct {
      Sieve sieves[2];
      unsigned filter[2048];
    } sifting;
  };
  alignas(16) Summary tiles[kOwn * kThreads];  // empty beyond the row's last
  unsigned short tile_queue[kMaxTiles];
  Shortlist shortlist;
};
static_assert(sizeof(Shared) <= kSharedBytes);

INLINE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }

// With `kAssumesDrafts`, this follows `Shared`: the drafts that the block takes to be accepted.
// They count towards the row's length, but no layer has observed them.
struct AssumedDrafts {
  int count;
  unsigned ids[kMaxAssumed];
};

INLINE AssumedDrafts& assumed_drafts() {
  return *reinterpret_cast<AssumedDrafts*>(shared_memory + kSharedBytes);
}

// The whole block: changes a shared variable that threads may have been reading until now.
template <class T>
INLINE void publish(T& variable, const T& value) {
  __syncthreads();
  if (threadIdx.x == 0) variable = value;
  __syncthreads();
}

// Any thread: adds to a shared counter, and returns its old value. The address seems to depend on
// the thread, or the compiler would first sum over the warp, which takes longer than it saves.
INLINE int reserve(int& counter, int count) { return atomicAdd(&counter + opaque_zero(), count); }
