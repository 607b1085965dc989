// A temperature as a filter: it removes no token, and changes the scale of the view.

#include "layers/common/depths.cuh"

// The whole block: applies least + range * (entropy / the most that it could be) ^ exponent.
NOINLINE void rescale(float least, float range, float exponent) {
  Shared& sh = shared();
  float temperature = least;
  if (range > 0) {
    float count = measure_depths(false).total;
    Depths depths = measure_depths(true);
    float share = __fdividef(log2f(depths.total) + float(depths.mean), log2f(fmaxf(count, 2)));
    temperature += range * exp2_fast(exponent * log2_fast(fminf(fmaxf(share, 1e-37f), 1)));
  }
  float best = best_kept();  // weights start from 1 again, or a low temperature might leave none
  narrow([&](Kept& kept) {
    sh.row.plan.temperature = temperature;  // for `rewrite`
    sh.view.top = best;
    sh.view.scale = __fdividef(kUnitScale / 4, temperature / 4);
    kept.clipped_weight = view_softmax()(kept.clipped_value);
  });
}
