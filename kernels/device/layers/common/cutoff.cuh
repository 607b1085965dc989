// What the epsilon and eta cutoffs share.

#include "select/tally.cuh"

// The whole block: removes the tokens that weigh less than `weight`, but for the best.
NOINLINE void keep_heavier(float weight) {
  float best = best_kept();
  raise_floor(fminf(view_softmax().value_at(weight), best));
}
