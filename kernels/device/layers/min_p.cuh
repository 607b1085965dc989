#include "core/layer.cuh"
#include "select/view.cuh"

// Removes the tokens whose weight is below `min_p` times the best one's.
struct MinPLayer : Layer {
  static INLINE void filter(const Row& row) {
    raise_floor(view_softmax().value_at(row.state.min_p.min_p));
  }
};
