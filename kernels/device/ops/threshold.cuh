#include "core/layer.cuh"
#include "select/choose.cuh"

// After top-p, removes the tokens whose probability as given, before any clipping, is below a
// threshold. If that would remove them all, the best token stays.
struct ThresholdLayer : Layer {
  static INLINE void filter(const Row& row) {
    float least = row.state.threshold.least;
    if (least > shared().view.top) {
      Token best = best_token();
      narrow([&](Kept& kept) { kept.last = best, kept.clipped_id = -1; });
    } else if (least > shared().kept.last.value) {
      raise_floor(least);
    }
  }
};
