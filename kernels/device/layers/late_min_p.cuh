#include "core/layer.cuh"
#include "select/view.cuh"

// Min-p after top-p, whose last token may have been clipped.
struct LateMinPLayer : Layer {
  static INLINE void filter(const Row& row) {
    float min_p = row.state.late_min_p.min_p, floor = view_softmax().value_at(min_p);
    narrow([&](Kept& kept) {
      kept.floor = fmaxf(kept.floor, floor);
      // At a tiny temperature, the clipped value rounds to the whole one.
      if (kept.clipped_weight < min_p) kept.clipped_value = -INF;
    });
  }
};
