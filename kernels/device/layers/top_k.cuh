#include "core/layer.cuh"

// The selection itself is in select/, which has a fixed order: this only supplies its k.
struct TopKSamplingLayer : Layer {
  static constexpr bool kUsual = true;

  static INLINE void configure(const Row& row, Plan& plan) { plan.top_k = row.state.top_k.k; }
};
