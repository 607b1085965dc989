#include "core/layer.cuh"

// End ids and the limit on the output's length.
struct StopCriteriaLayer : Layer {
  static INLINE int finish(const Row& row, int length) {
    const auto& state = row.state.stop_criteria;
    int token = row.token(length - 1);
    int first = 0, count = state.count;
    while (kLongChanges && count > 64) {  // the ids are sorted
      if (row.tables().stop_criteria.end_ids[first + count / 2] <= token) first += count / 2;
      count -= count / 2;
    }
    bool ends = false;
#pragma unroll 1
    for (int i = lane(); i < count; i += 32)
      ends |= row.tables().stop_criteria.end_ids[first + i] == token;
    if (any_lane(ends)) return kEndId;
    return length - row.prompt_length() >= state.max_tokens ? kLength : kNone;
  }
};
