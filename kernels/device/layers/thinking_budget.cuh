#include "core/layer.cuh"
#include "core/reduce.cuh"

// Forces the end marker once a block of thinking has used up its budget.
//
// The state is whether the sequence is `inside` a block, and `since`, where the last marker that
// counted ends. `forced` is the only token allowed next, or -1.
struct ThinkingBudgetLayer : Layer {
  static INLINE bool applies(const Row& row) { return row.state.thinking_budget.forced >= 0; }

  static INLINE unsigned banned(const Row& row, int id) {
    unsigned place = row.state.thinking_budget.forced - id;
    return place < kSpan ? ~(1u << place) : ~0u;
  }

  // Any thread: whether these n tokens stand just before `end`, and wholly after the last marker.
  static INLINE bool ends_in(const Row& row, int end, const int* tokens, int n) {
    if (end - n < row.state.thinking_budget.since) return false;
#pragma unroll 1
    for (int i = n - 1; i >= 0; --i)
      if (row.token(end - n + i) != tokens[i]) return false;
    return true;
  }

  // The whole block: follows the markers that end after position `from`, up to `to`.
  static NOINLINE void follow(int from, int to) {
    Row& row = shared().row;
    auto& state = row.state.thinking_budget;
    const int* opening = row.tables().thinking_budget.markers;
    const int* closing = opening + state.start_length;
    auto move_to = [&](int since, bool inside) {
      __syncthreads();
      if (threadIdx.x == 0) state.since = since, state.inside = inside;
      __syncthreads();
    };
    if (to < state.since) move_to(from = 0, false);
    while (from < to) {
      int end = from + 1 + threadIdx.x, event = kIntMax;  // 2 * end, plus 1 if a block opens
      if (end <= to) {
        bool may_open = !state.inside || end <= row.prompt_length();
        if (may_open && ends_in(row, end, opening, state.start_length)) event = 2 * end + 1;
        if (state.inside && ends_in(row, end, closing, state.end_length)) event = 2 * end;
      }
      event = block_min(event);
      from += kThreads;
      if (event != kIntMax) move_to(from = event / 2, event % 2);
    }
    int forced = -1;
    if (state.inside && to - state.since >= state.budget) {
      int written = 0;  // of the end marker
#pragma unroll 1
      for (int n = 1 + threadIdx.x; n < state.end_length; n += kThreads)
        if (ends_in(row, to, closing, n)) written = n;
      forced = closing[-block_min(-written)];
    }
    if (threadIdx.x == 0) state.forced = forced;
  }

  static INLINE void observe(Row&, int from, int to) { follow(from, to); }
};
