#include "core/layer.cuh"
#include "layers/common/depths.cuh"

// Keeps the logits within n standard deviations of the best.
struct TopNSigmaLayer : Layer {
  static NOINLINE void filter(const Row&) {
    const Shared& sh = shared();
    Depths depths = measure_depths(false);
    double sigma = sqrt(fmax(depths.mean_square - depths.mean * depths.mean, 0.0));
    raise_floor(sh.view.top - sh.row.state.top_n_sigma.n * sigma);
  }
};
