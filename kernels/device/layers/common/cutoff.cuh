// What the epsilon and eta cutoffs share.

#include "select/view.cuh"

// The whole block: removes the tokens that weigh less than `weight`, but for the best.
NOINLINE void keep_heavier(float weight) {
  Shared& sh = shared();
  float best = sh.view.top;
  if (sh.kept.first.value < INF) {
    measure();
    best = -INF;
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      if (Summary tile = sh.tiles[own_tile(i)]; tile.mass > 0) best = fmaxf(best, tile.top);
    best = block_max(best);
  }
  raise_floor(fminf(view_softmax().value_at(weight), best));
}
