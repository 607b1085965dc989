#include "core/layer.cuh"
#include "layers/common/cutoff.cuh"

// Removes the tokens whose probability is below epsilon.
struct EpsilonCutoffLayer : Layer {
  static INLINE void filter(const Row& row) {
    keep_heavier(row.state.epsilon_cutoff.cutoff * weigh_kept());
  }
};
