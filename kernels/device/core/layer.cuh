// The hooks that a layer may define. hooks.cuh and scan/edits.cuh call them.

#include "core/shared.cuh"
#include "core/top_output.cuh"

// A layer is a struct that derives from this one and hides the hooks it needs. Hooks run only for
// requests that use the layer.
struct Layer {
  // One thread: whether the layer has anything to do in this step.
  static INLINE bool applies(const Row&) { return true; }
  // One thread: writes the layer's part of the plan.
  static INLINE void configure(const Row&, Plan&) {}
  // Whether many requests use it. It then always applies, writes its part of the plan before the
  // others, and has its edit or mask on a short way that passes no other layer's.
  static constexpr bool kUsual = false;

  // Editing and masking layers: any thread by itself, for the span from `id` on.
  static INLINE void edit(const Row&, int id, Span&) {}
  // Whether `edit` may change anything there. It is called only where that can matter. The
  // order of the scan's sums follows this, so it must be the same however the sequence came about.
  static INLINE bool touches(const Row&, int id) { return true; }
  // Whether `edit` may raise a logit.
  static INLINE bool raises(const Row&) { return true; }
  // Whether `edit` changes every span, so that the scan had better inline it.
  static constexpr bool kDense = false;
  // Bit j bans token `id + j`. Bits from 8 on are ignored.
  static INLINE unsigned banned(const Row&, int id) { return 0; }
  // Asks for the memory that `edit` will soon read.
  static INLINE void prefetch(const Row&, int id) {}

  // Filters, the whole block: narrows the kept set (see view.cuh).
  static INLINE void filter(const Row&) {}
  // Any thread: the token that the request gains if its row has a NaN or no token left.
  static INLINE int rescue(const Row&) { return -1; }
  // Reports, the whole block: writes to `Shared::reports`. The view is the distribution of the
  // draw, unless that has all its mass on the token `only`, which is otherwise -1.
  static INLINE void report_draw(Row&, int only) {}
  // The same once the usual log-probs are written, for the distribution that they are of. The
  // token's value is a NaN if there is no view at all.
  static INLINE void report(Row&, Token drawn, int only, const TopOutput&) {}

  // The whole block: clears what the slot's last request left in the layer's tables.
  static INLINE void reset(Row&) {}
  // The whole block: the sequence had `from` tokens and now has `to`. If it shrank, the tokens
  // taken back can still be read. A new request's prompt arrives as a change from 0.
  static INLINE void observe(Row&, int from, int to) {}
  // One thread: if a layer has this, it stands for `observe` when a step adds `token` at
  // `position`. It must leave the state alone.
  static INLINE void count(const Row&, int token, int position) {}
  // Any thread: whether `observe` has anything to do for this request.
  static INLINE bool observes(const Row&) { return true; }
  // Any thread, if the layer's spec says that it may: whether this request's next token depends on
  // more of its sequence than the length.
  static INLINE bool needs_history(const Row&) { return true; }
  // Any thread: whether the layer, if it does, can take the latest tokens from `assumed_drafts`.
  static INLINE bool assumes_drafts(const Row&) { return false; }
  // The whole block, with `kLongChanges`: `finish` is about to be asked of lengths after `from`,
  // up to `to`.
  static INLINE void prepare_finish(const Row&, int from, int to) {}
  // One whole warp: the reason, if any, why a sequence cut to `length` tokens is finished.
  static INLINE int finish(const Row&, int length) { return kNone; }
};

// The whole block: zeroes a table. Every table is aligned and padded to 16 bytes.
template <class T, int N>
INLINE void clear_table(T (&table)[N]) {
#pragma unroll 1
  for (int i = threadIdx.x; i < (sizeof(table) + 15) / 16; i += kThreads)
    reinterpret_cast<uint4*>(table)[i] = {0, 0, 0, 0};
}
