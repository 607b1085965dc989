#include "core/layer.cuh"

// Top-p's value for this step. The selection itself is in select/nucleus.cuh.
//
// After n tokens without the reset id, p is max(p0 * decay^n, least). The state is only where
// those n tokens start, so a resumed request computes the very same p.
struct TopPSamplingLayer : Layer {
  static constexpr bool kUsual = true;

  static INLINE void configure(const Row& row, Plan& plan) {
    const auto& state = row.state.top_p;
    plan.clipped = state.clipped, plan.joint = state.joint;
    plan.top_p = state.p;
    if (state.log2_decay < 0) {
      int n = row.generated() - state.decays_from;
      plan.top_p = fmaxf(state.p * exp2f(n * state.log2_decay), state.least);
    }
  }

  static INLINE bool observes(const Row& row) { return row.state.top_p.reset_id >= 0; }
  static INLINE bool needs_history(const Row& row) { return observes(row); }

  static INLINE void observe(Row& row, int from, int to) {
    auto& state = row.state.top_p;
    int prompt = row.prompt_length();
    if (to < from) {
      publish(state.decays_from, 0);
      from = 0;
    }
#pragma unroll 1
    for (int position = max(from, prompt) + threadIdx.x; position < to; position += kThreads)
      if (row.token(position) == state.reset_id)
        atomicMax(&state.decays_from, position + 1 - prompt);
  }
};
