// Joins the editing and masking layers into one edit of a span. EDIT_LAYERS and MASK_LAYERS are
// generated: each calls its argument with (bit, name, struct) for every such layer, in order.

struct Fetched {
#define MEMBER(bit, name, L) L::Fetched name;
  EDIT_LAYERS(MEMBER)
#undef MEMBER
  unsigned banned;
};

// Any thread: starts the loads that the layers in `edits` need for a batch of spans.
INLINE void fetch_edits(unsigned edits, const Ids& ids, Fetched (&fetched)[kDepth]) {
  const Row& row = shared().row;
  Ids safe;
#pragma unroll
  for (int u = 0; u < kDepth; ++u) {
    safe.of[u] = ids.of[u] < kPastEnd ? ids.of[u] : 0;
    fetched[u] = {};
  }
#define FETCH(bit, name, L) \
  if (edits >> bit & 1)     \
    _Pragma("unroll") for (int u = 0; u < kDepth; ++u) fetched[u].name = L::fetch(row, safe.of[u]);
  EDIT_LAYERS(FETCH)
#undef FETCH
#define BAN(bit, name, L)                                                   \
  if (edits >> bit & 1)                                                     \
    _Pragma("unroll") for (int u = 0; u < kDepth; ++u) fetched[u].banned |= \
        L::banned(row, safe.of[u]);
  if (edits & kMaskLayers) {
    MASK_LAYERS(BAN)
  }
#undef BAN
}

// One whole warp, on one tile. Masks come last, so that no edit can undo one, and leave a NaN in
// place, so that the row still fails.
INLINE void apply_edits(unsigned edits, const Fetched& fetched, int id, Span& span) {
  const Row& row = shared().row;
#define EDIT(bit, name, L) \
  if (edits >> bit & 1) L::edit(row, fetched.name, id, span);
  EDIT_LAYERS(EDIT)
#undef EDIT
  if (edits & kMaskLayers) {
#pragma unroll
    for (int j = 0; j < kSpan; ++j)
      if (fetched.banned >> j & 1) span.z[j] = min_nan(span.z[j], -INF);
  }
}
