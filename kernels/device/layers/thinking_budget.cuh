#include "core/layer.cuh"
#include "core/reduce.cuh"
#include "layers/common/force.cuh"
#include "layers/common/sieve.cuh"

// Forces the message and the end marker once a block of thinking has used up its budget.
//
// The state is whether the sequence is `inside` a block, and `since`, where the last marker that
// counted ends. `forced` is the only token allowed next, or -1, and `written` have come before it.
struct ThinkingBudgetLayer : Layer {
  static INLINE bool applies(const Row& row) { return row.state.thinking_budget.forced >= 0; }

  static INLINE void edit(const Row& row, int id, Span& span) {
    span = force_tokens(span, id, &row.state.thinking_budget.forced, 1, true);
  }

  // One whole warp, whose lanes each ask about the n markers before `stop`, or with n = 0 about
  // none: the first lane whose stand just before its `end` and wholly after the last marker, or 32.
  static NOINLINE int first_match(int end, int stop, int n) {
    const Row& row = shared().row;
    const int *tokens = row.tokens(), *markers = row.tables().thinking_budget.markers;
    bool likely = n > 0 && end - n >= row.state.thinking_budget.since &&
                  tokens[end - 1] == markers[stop - 1] && tokens[end - n] == markers[stop - n];
#pragma unroll 1
    for (unsigned votes = ballot(likely); votes; votes &= votes - 1) {
      int i = __ffs(votes) - 1;
      if (same_tokens(tokens + shuffle(end, i), markers + shuffle(stop, i), shuffle(n, i)))
        return i;
    }
    return 32;
  }

  // The whole block: follows the markers that end after position `from`, up to `to`.
  static NOINLINE void follow(int from, int to) {
    Row& row = shared().row;
    auto& state = row.state.thinking_budget;
    int opening = state.start_length, closing = opening + state.forced_length;
    // How much of what is forced can have been written.
    int written = state.forced_length - 1;
    if (from > 0 && from < to && state.forced >= 0)
      written = min(written, state.written + to - from);
    auto move_to = [&](int since, bool inside) {
      __syncthreads();
      if (threadIdx.x == 0) state.since = since, state.inside = inside;
      __syncthreads();
    };
    if (to < state.since) move_to(from = 0, false);
    const int* markers = row.tables().thinking_budget.markers;
    sift_for_word(0, markers, opening, from, to);
    sift_for_word(1, markers + closing - state.end_length, state.end_length, from, to);
    while (from < to) {
      int end = from + 1 + threadIdx.x, event = kIntMax;  // 2 * end, plus 1 if a block opens
      bool may_open = end <= to && (!state.inside || end <= row.prompt_length()) && passes(0, end);
      bool may_close = end <= to && state.inside && passes(1, end);
      if (first_match(end, opening, may_open ? opening : 0) == lane()) event = 2 * end + 1;
      if (first_match(end, closing, may_close ? state.end_length : 0) == lane()) event = 2 * end;
      event = block_min(event);
      from += kThreads;
      if (event != kIntMax) move_to(from = event / 2, event % 2);
    }
    bool spent = state.inside && to - state.since >= state.budget;
#pragma unroll 1
    for (; spent && written > 0; written -= kThreads) {
      int n = max(written - int(threadIdx.x), 0);
      if (int found = -block_min(first_match(to, opening + n, n) == lane() ? -n : 0)) {
        written = found;
        break;
      }
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      state.written = max(written, 0);
      state.forced = spent ? row.tables().thinking_budget.markers[opening + state.written] : -1;
    }
  }

  static INLINE void observe(Row&, int from, int to) { follow(from, to); }
};
