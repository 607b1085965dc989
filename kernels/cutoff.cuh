// What the epsilon and eta cutoffs share.
#ifndef CUTOFF_CUH
#define CUTOFF_CUH

// The whole block: removes the tokens that weigh less than `weight`, but for the best.
NOINLINE void keep_heavier(float weight) {
  Shared& sh = shared();
  float best = sh.view.top;
  if (sh.kept.first.value < INF) {
    measure();
    best = -INF;
    for (int t = threadIdx.x; t < sh.row.tiles; t += kThreads)
      if (sh.tiles[t].mass > 0) best = fmaxf(best, sh.tiles[t].top);
    best = block_max(best);
  }
  raise_floor(fminf(view_weigher().value_at(weight), best));
}

#endif
