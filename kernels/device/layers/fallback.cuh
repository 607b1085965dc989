#include "core/layer.cuh"

// The token of a row that would fail.
struct FallbackLayer : Layer {
  static INLINE int rescue(const Row& row) { return row.state.fallback.token; }
};
