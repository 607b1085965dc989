#include "core/layer.cuh"
#include "select/log_probs.cuh"

// The drawn token's rank, and the log-probs of given ids.
struct ScoresLayer : Layer {
  // The whole block: how many of the view's values are at least this one.
  static INLINE int count_from(float value) {
    if (value == -INF) return shared().row.vocab;
    int count = 0;
    visit_queued(0, queue_tiles(value), [&](const Span& span, int) {
#pragma unroll
      for (int j = 0; j < kSpan; ++j) count += span.z[j] >= value;
    });
    return block_sum(count);
  }

  static INLINE void report(Row& row, Token drawn, int only, const TopOutput& top) {
    const auto& state = row.state.scores;
    if (state.ranks) {
      int rank = drawn.value == drawn.value ? count_from(drawn.value) : 1;
      if (threadIdx.x == 0) row.rank = rank;
    }
    if (!state.count) return;
    float log_mass = only < 0 ? logf(float(kept_mass())) : 0;
    if (int i = threadIdx.x; i < state.count) {
      int id = row.tables().scores.ids[i], place = row.plan.logprobs + i;
      global(top.ids)[place] = id;
      global(top.log_probs)[place] = only < 0 ? log_prob_in_view({value_in_view(id), id}, log_mass)
                                     : id == only ? 0
                                                  : -INF;
    }
  }
};
