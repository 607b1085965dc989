#include "core/layer.cuh"

// Masks some ids until the output is long enough.
struct MinTokensLayer : Layer {
  static INLINE bool applies(const Row& row) {
    return row.generated() < row.state.min_tokens.min_tokens;
  }

  static INLINE unsigned banned(const Row& row, int id) {
    unsigned bits = 0;
#pragma unroll 1
    for (int i = 0; i < row.state.min_tokens.count; ++i) {
      unsigned place = row.tables().min_tokens.end_ids[i] - id;
      if (place < kSpan) bits |= 1 << place;
    }
    return bits;
  }
};
