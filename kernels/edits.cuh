// Joins the editing and masking layers into one edit of a span. EDIT_LAYERS and MASK_LAYERS are
// generated: each calls its argument with (bit, name, struct) for every such layer, in order.

// How many tiles a warp asks for before it needs them. They wait in the cache, not in registers,
// so loops over tiles need no unrolling.
constexpr int kAhead = kBatchWords / kSpanWords;

// One whole warp, on one tile.
NOINLINE void prefetch_edits(unsigned edits, int id) {
  const Row& row = shared().row;
#define PREFETCH(bit, name, L) \
  if (edits >> bit & 1) L::prefetch(row, id);
  EDIT_LAYERS(PREFETCH)
  if (edits & kMaskLayers) {
    MASK_LAYERS(PREFETCH)
  }
#undef PREFETCH
}

// One whole warp, on one tile: asks for its logits, and for what the layers in `edits` will read.
INLINE void prefetch_tile(const Logit* logits, int vocab, unsigned edits, int id) {
  if (id < vocab) prefetch(logits + id);
  if (edits) prefetch_edits(edits, id);
}

// One whole warp, on one tile. Masks come last, so that no edit can undo one, and leave a NaN in
// place, so that the row still fails.
NOINLINE Span apply_edits(Span span, unsigned edits, int id) {
  const Row& row = shared().row;
#define EDIT(bit, name, L) \
  if (edits >> bit & 1) L::edit(row, id, span);
  EDIT_LAYERS(EDIT)
#undef EDIT
  if (edits & kMaskLayers) {
    unsigned banned = 0;
#define BAN(bit, name, L) \
  if (edits >> bit & 1) banned |= L::banned(row, id);
    MASK_LAYERS(BAN)
#undef BAN
#pragma unroll
    for (int j = 0; j < kSpan; ++j)
      if (banned >> j & 1) span.z[j] = min_nan(span.z[j], -INF);
  }
  return span;
}
