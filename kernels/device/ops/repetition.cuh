// The edits of the stateless operators.

#include "core/layer.cuh"
#include "layers/common/repeat_penalty.cuh"

INLINE bool is_penalty(float penalty) { return penalty > 0 && penalty <= kFloatMax; }

// The repetition penalty, for the tokens whose bit is set in `Row::bitmask`.
struct RepetitionLayer : Layer {
  static INLINE void prefetch(const Row& row, int id) { ::prefetch(row.bitmask + id / 32); }

  static INLINE unsigned seen_in(const Row& row, int id) {
    return global(row.bitmask)[id / 32] >> id % 32 & 0xff;
  }

  static INLINE bool touches(const Row& row, int id) { return seen_in(row, id); }
  static INLINE bool raises(const Row& row) { return row.state.repetition.penalty <= 1; }

  static INLINE void edit(const Row& row, int id, Span& span) {
    unsigned seen = seen_in(row, id);
    if (!seen) return;
#pragma unroll
    for (int j = 0; j < kSpan; ++j)
      if (seen >> j & 1) span.z[j] = repeat_penalty(span.z[j], row.state.repetition.penalty);
  }
};

// Masks one token: an end id that would come too early.
struct BannedIdLayer : Layer {
  static INLINE unsigned banned(const Row& row, int id) {
    unsigned place = row.state.banned_id.id - id;
    return place < kSpan ? 1 << place : 0;
  }
};
