#include "core/layer.cuh"
#include "layers/common/rescale.cuh"

// The temperature after all the filters.
struct LateTemperatureLayer : Layer {
  static INLINE void filter(const Row& row) {
    const auto& state = row.state.late_temperature;
    rescale(state.least, state.range, state.exponent);
  }
};
