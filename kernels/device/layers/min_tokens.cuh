#include "core/layer.cuh"

// Masks `count` ids until the output is long enough, and the `at_begin` after them in its first
// step that is not forced.
struct MinTokensLayer : Layer {
  static INLINE bool is_short(const Row& row) {
    return row.generated() < row.state.min_tokens.min_tokens;
  }

  static INLINE bool begins(const Row& row) {
    const auto& state = row.state.min_tokens;
    return (state.at_begin > 0) & (row.generated() == (state.forced & (row.prompt_length() <= 1)));
  }

  static INLINE bool applies(const Row& row) { return is_short(row) | begins(row); }

  static INLINE unsigned banned(const Row& row, int id) {
    const auto& state = row.state.min_tokens;
    unsigned bits = 0;
    int end = state.count + (begins(row) ? state.at_begin : 0);
#pragma unroll 1
    for (int i = is_short(row) ? 0 : state.count; i < end; ++i) {
      unsigned place = row.tables().min_tokens.end_ids[i] - id;
      if (place < kSpan) bits |= 1 << place;
    }
    return bits;
  }
};
