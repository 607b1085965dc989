#include "core/layer.cuh"
#include "select/rank.cuh"

// Keeps the best tokens while they hold at most a share of the entropy of the best `kLeaders`.
struct TopHLayer : Layer {
  static constexpr int kLeaders = 100;

  static NOINLINE void filter(const Row&) {
    Shared& sh = shared();
    int n = gather_best(kLeaders), i = threadIdx.x;
    if (n == 0) return;
    float* terms = sh.candidates.weight;
    float weight = i < n ? terms[i] : 0, others = block_sum(i ? weight : 0);
    // The logarithm of the total, to which the others may add less than a float's last digit.
    float log_total = others < 1e-3f ? others * (1 - others / 2) * kLog2E : log2f(1 + others);
    if (weight > 0)
      terms[i] = weight * (log_total - view_softmax().exponent(sh.candidates.token[i].value));
    __syncthreads();
    Found found = block_find(terms, 1, n, sh.row.state.top_h.share, 0, false);
    int place = found.index - (found.before + found.term > found.target);
    Token last = sh.candidates.token[max(place, 0)];
    keep_through(last);
    raise_floor(last.value);  // which is implied, but spares the later passes most tiles
  }
};
