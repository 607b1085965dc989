#include "core/layer.cuh"
#include "layers/common/cutoff.cuh"
#include "layers/common/depths.cuh"

// Removes the tokens whose probability is below min(eta, sqrt(eta) * exp(-entropy)).
struct EtaCutoffLayer : Layer {
  static NOINLINE void filter(const Row&) {
    Depths depths = measure_depths(true);
    const auto& state = shared().row.state.eta_cutoff;
    keep_heavier(fminf(state.cutoff * float(depths.total), state.root * exp2_fast(-depths.mean)));
  }
};
