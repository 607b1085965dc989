// What the epsilon and eta cutoffs share.

#include "select/view.cuh"

// The whole block: the value of the best kept token.
NOINLINE float best_kept() {
  Shared& sh = shared();
  if (!(sh.kept.first.value < INF)) return sh.view.top;
  measure();
  float best = -INF;
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    if (Summary tile = sh.tiles[own_tile(i)]; tile.mass > 0) best = fmaxf(best, tile.top);
  return block_max(best);
}

// The whole block: removes the tokens that weigh less than `weight`, but for the best.
NOINLINE void keep_heavier(float weight) {
  float best = best_kept();
  raise_floor(fminf(view_softmax().value_at(weight), best));
}
