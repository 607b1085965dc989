#include "core/row.cuh"

// Where a row's best tokens go.
struct TopOutput {
  long long* ids;
  float* log_probs;
  int width;  // at most `kMaxCandidates`

  INLINE void put(int place, int id, float log_prob) const {
    global(ids)[place] = log_prob > -INF ? id : -1;
    global(log_probs)[place] = log_prob;
  }
  // One whole warp.
  INLINE void clear_by_warp() const {
#pragma unroll 1
    for (int i = lane(); i < width; i += 32) put(i, -1, -INF);
  }
  INLINE void clear_from(int place) const {
    int i = threadIdx.x;
    if (i >= place && i < width) put(i, -1, -INF);
  }
};
