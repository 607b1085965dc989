#include "core/layer.cuh"

// The selection itself is in list.cuh, rank.cuh and draw.cuh.
struct TopKSamplingLayer : Layer {
  static INLINE void configure(const Row& row, Plan& plan) { plan.top_k = row.state.top_k.k; }
};
