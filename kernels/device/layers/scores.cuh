#include "core/layer.cuh"
#include "layers/common/depths.cuh"
#include "select/log_probs.cuh"

// The token's rank, the log-probs of given ids, the entropy, and the kept set.
struct ScoresLayer : Layer {
  // The last two need the views that log-probs would.
  static INLINE void configure(const Row& row, Plan& plan) {
    const auto& state = row.state.scores;
    if ((plan.logprobs < 0) & !state.entropy) plan.logprobs_mode = kSampled;
    plan.logprobs = max(plan.logprobs, 0), plan.needs_final |= state.kept;
  }

  static INLINE void report_draw(Row& row, int only) {
    if (!row.state.scores.kept) return;
    const Reports& reports = shared().reports;
    int count = only < 0 ? count_drawable() : 1;
    if (threadIdx.x == 0) *global(reports.num_kept) = count;
    if (count > reports.max_kept) return;
    if (only < 0) tally_drawable(reports.kept_ids);
    if ((only >= 0) & (threadIdx.x == 0)) *global(reports.kept_ids) = only;
    __syncthreads();
  }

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

  static INLINE void report(Row& row, Token token, int only, const TopOutput& top) {
    const auto& state = row.state.scores;
    const Reports& reports = shared().reports;
    if (state.ranks) {
      bool viewed = token.value == token.value;
      int rank = viewed ? count_from(token.value) : token.id == only ? 1 : row.vocab;
      if (threadIdx.x == 0) *global(reports.rank) = rank;
    }
    if (state.entropy && only < 0) {
      float entropy = measure_depths(true).entropy();
      if (threadIdx.x == 0) *global(reports.entropy) = entropy;
    }
    if (!state.count) return;
    float log_mass =
        only < 0 ? logf(scores_unfiltered(row.plan) ? kept_mass() : sampled_mass()) : 0;
    if (int i = threadIdx.x; i < state.count) {
      int id = row.tables().scores.ids[i], place = row.plan.logprobs + i;
      global(top.ids)[place] = id;
      global(top.log_probs)[place] = only < 0 ? log_prob_in_view({value_in_view(id), id}, log_mass)
                                     : id == only ? 0
                                                  : -INF;
    }
  }
};
