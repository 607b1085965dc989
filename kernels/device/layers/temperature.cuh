#include "core/layer.cuh"

// The temperature edits no logit in the fused step: it is the scale of every weight.
struct TemperatureLayer : Layer {
  static constexpr bool kUsual = true;

  static INLINE void configure(const Row& row, Plan& plan) {
    plan.temperature = row.state.temperature.temperature;
  }
};
