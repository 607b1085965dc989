// What the kernels that score a token leave for gradient.cu, and the inputs that they share.

#include "scan/scan.cuh"

// Where a row's kept set comes from, if the row has a gradient at all.
enum Source { kFlat, kNoAnswer, kFilters, kList, kMask };

// The tokens from `floor` up that rank at or before `last`.
struct Bounds {
  float floor;
  Token last;
};
#define UNBOUNDED (Bounds{-INF, {-INF, kIntMax}})

// A row's distribution.
struct Policy {
  Source source;
  int token;  // -1 if its log-prob has no gradient
  float top, scale, log_mass, entropy;
  Bounds kept;
  // If `kept.last` is clipped: its probability, or else 0, and the p and the set of that top-p.
  float clipped, top_p;
  Bounds measured;
};
static_assert(sizeof(Policy) == 4 * kPolicyWords);

INLINE Policy& policy_of(void* policies, long long index) {
  return *reinterpret_cast<Policy*>(static_cast<float*>(policies) + index * kPolicyWords);
}

// Where a row starts. Rows come in groups, such as the sequences of a batch.
INLINE long long offset_of(const Groups& groups, unsigned index) {
  return index / groups.size * groups.stride + index % groups.size * groups.row_stride;
}

// A list of at most `kMaxListed` ids is held in registers. A longer one becomes a mask.
constexpr int kListedEach = kMaxListed / kThreads;

// Any thread: an entry of a row's list. It is -1 if there is none, and at most `kIntMax`.
INLINE int listed_id(const Lists& lists, long long index, int place) {
  if (place >= lists.width) return -1;
  const char* cell = static_cast<const char*>(lists.ids) + index * lists.stride;
  long long id = lists.wide ? reinterpret_cast<const long long*>(cell)[place]
                            : reinterpret_cast<const int*>(cell)[place];
  return min(max(id, -1ll), (long long)kIntMax);
}
