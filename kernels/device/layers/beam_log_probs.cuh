#include "core/layer.cuh"

// Turns a beam's logits into log-probs before any other layer edits them. `scan_beams` has stored
// the row's normaliser by then.
struct BeamLogProbsLayer : Layer {
  static INLINE float log_prob(const Row& row, float z, int id) {
    const auto& state = row.state.beam_log_probs;
    if (state.top == INF) return id == state.winner ? 0 : -INF;
    return (z - state.top) - state.log_mass;
  }

  static INLINE void edit(const Row& row, int id, Span& span) {
#pragma unroll
    for (int j = 0; j < kSpan; ++j) span.z[j] = log_prob(row, span.z[j], id + j);
  }
};
