// Joins the editing and masking layers into one edit of a span. EDIT_LAYERS and MASK_LAYERS are
// generated: each calls its argument with (bit, name, struct) for every such layer, in order.
// Any thread may call these functions; `edits` has a bit for each layer that acts.

#include "core/layer.cuh"
#include "generated/editing_layers.cuh"
#include "scan/source.cuh"

#define USUAL(bit, name, L) | LayerBits(L::kUsual) << bit
constexpr LayerBits kUsualEdits = 0 EDIT_LAYERS(USUAL) MASK_LAYERS(USUAL);
#undef USUAL

// For hooks whose order does not matter: most rows then pass all the rare layers in one test.
template <class Call>
INLINE void usual_first(LayerBits edits, Call call) {
  call(edits & kUsualEdits);
  if (edits & ~kUsualEdits) call(edits & ~kUsualEdits);
}

// Asks for what the layers will read to edit some spans.
template <int N>
INLINE void prefetch_edits(LayerBits edits, const int (&ids)[N]) {
  const Row& row = shared().row;
#define PREFETCH(bit, name, L)                                              \
  if (layers >> bit & 1) {                                                  \
    _Pragma("unroll") for (int u = 0; u < N; ++u) L::prefetch(row, ids[u]); \
  }
  usual_first(edits, [&](LayerBits layers) { EDIT_LAYERS(PREFETCH) });
#undef PREFETCH
}

// Asks for a span's logits, and for what the edits will read.
NOINLINE void prefetch_tile(const Logit* logits, int vocab, LayerBits edits, int id) {
  if (id < readable_end(vocab, id)) prefetch(logits + id);
  int ids[] = {id};
  prefetch_edits(edits, ids);
}

// Which spans of a batch the edits touch: bit u of `changed`, or of `lowered` by edits that raise
// no logit.
struct Reach {
  unsigned lowered, changed;
};

INLINE Reach reach_of(LayerBits edits, const int (&ids)[kAhead]) {
  const Row& row = shared().row;
  Reach reach = {};
#define REACH(bit, name, L)                                                                     \
  if (layers >> bit & 1) {                                                                      \
    unsigned touched = 0;                                                                       \
    _Pragma("unroll") for (int u = 0; u < kAhead; ++u) touched |= L::touches(row, ids[u]) << u; \
    if (L::raises(row))                                                                         \
      reach.changed |= touched;                                                                 \
    else                                                                                        \
      reach.lowered |= touched;                                                                 \
  }
  usual_first(edits, [&](LayerBits layers) { EDIT_LAYERS(REACH) });
#undef REACH
  return reach;
}

// The tokens that the masks ban in up to four spans: one byte for each.
template <int N>
INLINE unsigned banned_in(LayerBits edits, const int (&ids)[N]) {
  const Row& row = shared().row;
  unsigned banned = 0;
#define BAN(bit, name, L)                                                                   \
  if (layers >> bit & 1) {                                                                  \
    _Pragma("unroll") for (int u = 0; u < N; ++u) banned |= (L::banned(row, ids[u]) & 0xff) \
                                                            << 8 * u;                       \
  }
  usual_first(edits, [&](LayerBits layers) { MASK_LAYERS(BAN) });
#undef BAN
  return banned;
}

// A mask leaves a NaN in place, so that the row still fails.
INLINE void apply_mask(Span& span, unsigned banned) {
#pragma unroll
  for (int j = 0; j < kSpan; ++j)
    if (banned >> j & 1) span.z[j] = min_nan(span.z[j], -INF);
}

INLINE void apply_mask(Packed& packed, unsigned banned) {
  banned &= 0xff;
#pragma unroll
  for (int w = 0; w < kSpanWords; ++w) {
    unsigned& word = packed.word[w];
    if (kPerWord == 1) {
      if (banned >> w & 1) word = __float_as_uint(min_nan(__uint_as_float(word), -INF));
    } else {  // the two bits become the signs of two infinities
      word = min_nan_pairs(word, kAbsent & (banned * 0x8001 << (15 - 2 * w) | 0x7fff7fff));
    }
  }
}

// `edited_span`, where only some of `kLayers` act. Their tables travel while the logits do.
template <LayerBits kLayers>
INLINE Span edit_span(const Logit* logits, LayerBits edits, int id) {
  const Row& row = shared().row;
  Packed stored = load_span(logits, row.vocab, id);
  int ids[] = {id};
  prefetch_edits(edits & kUsualEdits, ids);
  unsigned banned = banned_in(edits & kLayers & kMaskLayers, ids);
  Span span = unpack(stored);
#define EDIT(bit, name, L) \
  if ((kStage & kLayers) >> bit & 1 && edits >> bit & 1) L::edit(row, id, span);
  {
    constexpr LayerBits kStage = ~kForceLayers;
    EDIT_LAYERS(EDIT)
  }
  if (edits & kLayers & kMaskLayers) apply_mask(span, banned);
  if (constexpr LayerBits kStage = kForceLayers; edits & kStage) {
    EDIT_LAYERS(EDIT)
  }
#undef EDIT
  return span;
}

// A span of logits after the edits. Masks follow those, so that only a forced token can undo one.
NOINLINE Span edited_span(const Logit* logits, LayerBits edits, int id) {
  if (edits & ~kUsualEdits) return edit_span<~LayerBits(0)>(logits, edits, id);
  return edit_span<kUsualEdits>(logits, edits, id);
}

#define DENSE(bit, name, L) | LayerBits(L::kDense) << bit
constexpr LayerBits kDenseLayers = 0 EDIT_LAYERS(DENSE);
#undef DENSE

// A batch whose values no longer fit the logits' dtype.
struct DenseBatch {
  Span of[kAhead];
};
INLINE Span unpack(const Span& span) { return span; }
INLINE float packed_max(const Span& span) { return span_max(span); }

// A batch after the dense edits and the masks, which is right where no other edit reaches.
INLINE DenseBatch dense_edits(const Batch& batch, LayerBits edits, const int (&ids)[kAhead],
                              unsigned banned) {
  DenseBatch dense;
#pragma unroll
  for (int u = 0; u < kAhead; ++u) dense.of[u] = unpack(batch.of[u]);
#define EDIT(bit, name, L)                                                                         \
  if (L::kDense && edits >> bit & 1) {                                                             \
    _Pragma("unroll") for (int u = 0; u < kAhead; ++u) L::edit(shared().row, ids[u], dense.of[u]); \
  }
  EDIT_LAYERS(EDIT)
#undef EDIT
  if (banned) {
#pragma unroll
    for (int u = 0; u < kAhead; ++u) apply_mask(dense.of[u], banned >> 8 * u);
  }
  return dense;
}
