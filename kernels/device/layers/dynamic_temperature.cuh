#include "core/layer.cuh"
#include "layers/common/rescale.cuh"

// The temperature by the entropy, before the filters that weigh tokens.
struct DynamicTemperatureLayer : Layer {
  static INLINE void filter(const Row& row) {
    const auto& state = row.state.dynamic_temperature;
    rescale(state.least, state.range, state.exponent);
  }
};
