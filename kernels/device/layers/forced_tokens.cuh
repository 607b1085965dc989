#include "core/layer.cuh"
#include "layers/common/force.cuh"

// Forces the first of `ids` after a lone start token, and one of the `count` others as the last.
struct ForcedTokensLayer : Layer {
  static INLINE bool ends(const Row& row) {
    const auto& state = row.state.forced_tokens;
    return (state.count > 0) &
           ((row.generated() + 1 >= state.max_tokens) | (row.length() + 1 >= row.max_seq_len));
  }

  static INLINE bool applies(const Row& row) {
    return ends(row) | (row.state.forced_tokens.begins & !row.generated() & (row.length() <= 1));
  }

  static INLINE void edit(const Row& row, int id, Span& span) {
    int last = ends(row), count = last ? row.state.forced_tokens.count : 1;
    span = force_tokens(span, id, row.tables().forced_tokens.ids + last, count, false);
  }
};
