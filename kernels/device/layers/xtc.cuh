#include "core/layer.cuh"
#include "select/draw.cuh"
#include "select/tally.cuh"

// XTC: by chance, removes all but the last of the tokens that reach a threshold.
struct XtcLayer : Layer {
  static NOINLINE void filter(const Row&) {
    const auto& state = shared().row.state.xtc;
    if (uniform(row_random(kXtc).first) >= state.probability) return;
    float least = state.threshold * float(weigh_kept());
    if (least > 1) return;  // at a tiny temperature, its value would round to the best one
    Tally tally = tally_kept(fmaxf(view_softmax().value_at(least), -kFloatMax));
    if (block_sum(tally.count) < 2) return;
    float value = block_min(tally.last.value);
    int id = -block_min(tally.last.value == value ? -tally.last.id : 1);
    if (threadIdx.x == 0) shared().kept.first = {value, id};
    rebase(value);  // or the weights of a very unlikely rest would all be 0
  }
};
