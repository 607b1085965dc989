// Reduces tiles to a `Summary` each. A summary depends on its tile alone, so results do not depend
// on the batch.

#include "scan/edits.cuh"

// A warp scans `kAhead` consecutive tiles at a time. Its lanes split into one group for each tile,
// because then a single round of shuffles reduces all those tiles at once. So a lane's spans lie in
// one tile, `kStep` ids apart.
constexpr int kGroup = 32 / kAhead;
constexpr int kStep = kGroup * kSpan;
constexpr int kBatchIds = kAhead * kTile;

// Any thread: a batch of an aligned row, not yet trimmed.
INLINE Batch load_batch(const Logit* logits, int vocab, int id) {
  Batch batch;
#pragma unroll
  for (int u = 0; u < kAhead; ++u) batch.of[u] = load_aligned<true>(logits, vocab, id + u * kStep);
  return batch;
}

// The ids of a lane's spans, given the first, which is not negative. The mask changes nothing, but
// shows the compiler that they are small and lie in one tile.
INLINE BatchIds batch_ids(int id) {
  constexpr int kIdBits = kIntMax / 2 & ~(kTile - kStep) & -kSpan;
  BatchIds ids;
#pragma unroll
  for (int u = 0; u < kAhead; ++u) ids.of[u] = (id & kIdBits) + u * kStep;
  return ids;
}

// One whole warp: joins `x` over each group of lanes.
template <int kLanes = kGroup, class T, class Join>
INLINE T across_group(T x, Join join) {
#pragma unroll
  for (int distance = kLanes / 2; distance; distance /= 2) x = join(x, shuffle_xor(x, distance));
  return x;
}

// Whether the votes of a `ballot` have a bit of this lane's group.
constexpr unsigned kFirstGroup = (1u << kGroup) - 1;
INLINE bool in_group(unsigned votes) { return votes >> (lane() & -kGroup) & kFirstGroup; }

INLINE int first_place(const Span& span, float z) {
  int place = kTile;
#pragma unroll
  for (int j = kSpan - 1; j >= 0; --j) place = span.z[j] == z ? j : place;
  return place;
}

// One whole warp: stores the summary of each group's tile.
INLINE void record(Summary summary, unsigned id, Summary* summaries) {
  if (lane() % kGroup == 0) global(summaries)[id / kTile] = summary;
}

// The maxima of a lane's spans, and of their tile.
struct Maxima {
  float of[kAhead], tile;
};

// One whole warp.
template <class Spans>
INLINE Maxima maxima_of(const Spans& batch) {
  Maxima maxima;
  float top = maxima.of[0] = packed_max(batch.of[0]);
#pragma unroll
  for (int u = 1; u < kAhead; ++u) top = max_nan(top, maxima.of[u] = packed_max(batch.of[u]));
  maxima.tile = across_group(top, max_nan);
  return maxima;
}

// One whole warp: adds a term for each span of the lane's tile, in the order of `warp_sum`.
INLINE float tile_sum(const float (&terms)[kAhead]) {
  float sum = kAhead == 2 ? terms[0] + terms[1]
                          : (terms[0] + terms[2 % kAhead]) + (terms[1] + terms[3 % kAhead]);
  return across_group(sum, [](float a, float b) { return a + b; });
}

// One whole warp: records the tiles of a batch, and returns the summary of the lane's. A tile's
// mass is relative to its own maximum, and a best id is stored as its bits.
template <class Spans>
INLINE Summary summarize_batch(const Spans& batch, const Maxima& maxima, int id, Detail detail,
                               float scale, Summary* summaries) {
  Summary summary = {maxima.tile, 0};
  if (detail == kMass) {
    SoftmaxScale softmax(summary.top, scale);
    float sums[kAhead];
#pragma unroll
    for (int u = 0; u < kAhead; ++u) sums[u] = span_sum(weigh(unpack(batch.of[u]), softmax));
    summary.mass = tile_sum(sums);
  } else if (detail == kBestId) {
    auto best = batch.of[kAhead - 1];
    int first = id + (kAhead - 1) * kStep;
#pragma unroll
    for (int u = kAhead - 2; u >= 0; --u)
      if (maxima.of[u] == summary.top) best = batch.of[u], first = id + u * kStep;
    first += first_place(unpack(best), summary.top);
    summary.mass = __int_as_float(across_group(first, [](int a, int b) { return min(a, b); }));
  }
  record(summary, id, summaries);
  return summary;
}

// A bit for each of a lane's spans that holds its tile's maximum or, if that is recorded, best id.
INLINE unsigned spans_at_top(const Maxima& maxima, Summary summary, int id, Detail detail) {
  if (detail == kBestId) {
    unsigned offset = __float_as_int(summary.mass) - id;
    return offset < kTile && offset % kStep < kSpan ? 1 << offset / kStep : 0;
  }
  unsigned at_top = 0;
#pragma unroll
  for (int u = 0; u < kAhead; ++u) at_top |= (maxima.of[u] == summary.top) << u;
  return at_top;
}

// One whole warp, where edits only lower logits and no detail is wanted: records the maximum of
// each tile's untouched spans, and queues the touched ones that exceed it for `raise_by_span`.
// Returns whether any did not fit the queue.
INLINE bool summarize_untouched(const Logit* logits, const Maxima& maxima, const BatchIds& ids,
                                LayerBits edits, unsigned touched, Summary* summaries) {
  float top = -INF;
#pragma unroll
  for (int u = 0; u < kAhead; ++u) top = max_nan(top, touched >> u & 1 ? -INF : maxima.of[u]);
  top = across_group(top, max_nan);
  record({top, 0}, ids.of[0], summaries);
  unsigned above = 0;
#pragma unroll
  for (int u = 0; u < kAhead; ++u) above |= !(maxima.of[u] <= top) << u;
  if (!(above &= touched)) return false;
  prefetch_edits(edits, ids.of);
  int place = reserve(shared().queued_spans, __popc(above));
#pragma unroll 1
  for (; above && place < kMaxQueuedSpans; above &= above - 1) {
    int id = shared().gathering.spans[place++] = ids.of[0] + (__ffs(above) - 1) * kStep;
    prefetch(logits + id);
  }
  return above;
}

// Any thread: raises a tile's recorded maximum to that of one of its spans, with all its edits.
INLINE void raise_by_span(const Logit* logits, LayerBits edits, int id, Summary* summaries) {
  int bits = __float_as_int(span_max(edited_span(logits, edits, id)));
  float* top = &global(summaries)[unsigned(id) / kTile].top;
  if (bits >= 0) {
    atomicMax(reinterpret_cast<int*>(top), bits);
  } else {
    atomicMin(reinterpret_cast<unsigned*>(top), unsigned(bits));
  }
}

// One whole warp: records a tile with all its edits.
NOINLINE void summarize_edited(const Logit* logits, LayerBits edits, int tile, Detail detail,
                               float scale, Summary* summaries) {
  if (tile >= shared().row.tiles) return;
  int id = tile * kTile + lane() * kSpan;
  Span span = edited_span(logits, edits, id);
  Summary summary = {warp_max(span_max(span)), 0};
  if (detail == kMass) {
    summary.mass = warp_sum(span_sum(weigh(span, SoftmaxScale(summary.top, scale))));
  } else if (detail == kBestId) {
    int first = warp_min(id + first_place(span, summary.top));
    summary.mass = __int_as_float(first);
  }
  if (lane() == 0) global(summaries)[tile] = summary;
}

// A sum needs every edit, but the edits of a real history touch few spans of most tiles. The scan
// leaves up to `kSetAside` spans of a tile out, and the block adds those of all tiles at once.
constexpr int kSetAside = 4;

// Such tiles queue from the end of `Shared::tile_queue`, and `Shared::tiles` holds their spans.
INLINE unsigned short& set_aside_tile(int i) { return shared().tile_queue[kMaxTiles - 1 - i]; }
INLINE unsigned& set_aside_spans(int tile) {
  return reinterpret_cast<unsigned*>(shared().tiles)[tile];
}

// One whole warp: sets the touched spans of the lane's tile aside, and makes them absent from the
// batch. Returns false, and does neither, if they are too many or if the tile is `stale` anyway.
INLINE bool set_aside(const Logit* logits, Batch& batch, const BatchIds& ids, LayerBits edits,
                      unsigned touched, bool stale) {
  unsigned spans = stale ? ~0u : 0;
#pragma unroll
  for (int u = 0; u < kAhead; ++u) spans |= (touched >> u & 1) << (u * kGroup + lane() % kGroup);
  spans = across_group(spans, [](unsigned a, unsigned b) { return a | b; });
  if (__popc(spans) > kSetAside) return false;
  if (spans && lane() % kGroup == 0) {
    int tile = set_aside_tile(reserve(shared().queued_spans, 1)) = ids.of[0] / kTile;
    set_aside_spans(tile) = spans;
  }
  if (touched) prefetch_edits(edits, ids.of);
#pragma unroll
  for (int u = 0; u < kAhead; ++u) {
    if (touched >> u & 1) prefetch(logits + ids.of[u]);
#pragma unroll
    for (int w = 0; w < kSpanWords; ++w)
      batch.of[u].word[w] = touched >> u & 1 ? kAbsent : batch.of[u].word[w];
  }
  return true;
}

// One whole warp: adds their spans to the summaries of some tiles from the `first` that were set
// aside. Each lane takes one span.
NOINLINE void add_set_aside(const Logit* logits, LayerBits edits, int first, float scale,
                            Summary* summaries) {
  int i = first + lane() / kSetAside, count = shared().queued_spans;
  int tile = set_aside_tile(min(i, count - 1));
  unsigned spans = i < count ? set_aside_spans(tile) : 0;
#pragma unroll
  for (int j = 1; j < kSetAside; ++j) spans &= spans - (j <= lane() % kSetAside);
  Summary rest = global(summaries)[tile];
  Span span = {{-INF, -INF, -INF, -INF, -INF, -INF, -INF, -INF}};
  if (spans) span = edited_span(logits, edits, tile * kTile + (__ffs(spans) - 1) * kSpan);
  SoftmaxScale softmax(across_group<kSetAside>(max_nan(span_max(span), rest.top), max_nan), scale);
  float mass = span_sum(weigh(span, softmax));
  mass = across_group<kSetAside>(mass, [](float a, float b) { return a + b; });
  if ((i < count) & (lane() % kSetAside == 0))
    global(summaries)[tile] = {softmax.top, fmaf(rest.mass, softmax(rest.top), mass)};
}

// One whole warp: summarises a batch after `edits` as far as that is quick, and returns whether the
// lane's tile is stale, so that it has to take the long way. `maxima` are those before any edit,
// and are not needed beside masks or dense edits, which apply at once.
//
// An edit that only lowers logits cannot change a maximum that lies in another span.
INLINE bool summarize_quickly(const Logit* logits, Batch batch, Maxima maxima, const BatchIds& ids,
                              LayerBits edits, Reach reach, unsigned banned, Detail detail,
                              float scale, Summary* summaries) {
  int id = ids.of[0];
  if (edits & kDenseLayers) {
    DenseBatch dense = dense_edits(batch, edits, ids.of, banned);
    summarize_batch(dense, maxima_of(dense), id, detail, scale, summaries);
    return reach.changed | reach.lowered;  // a dense edit may turn the order round
  }
  bool sparse = edits & ~kMaskLayers, stale = reach.changed;
  bool sets_aside = sparse && detail == kMass && any_lane(reach.lowered);
  if (sets_aside) stale = !set_aside(logits, batch, ids, edits, reach.lowered, stale);
  if (sparse && all_lanes(stale)) return true;
  if (edits & kMaskLayers) {
#pragma unroll
    for (int u = 0; u < kAhead; ++u) apply_mask(batch.of[u], banned >> 8 * u);
  }
  if (edits & kMaskLayers || sets_aside) maxima = maxima_of(batch);
  if (sparse && detail == kNothing && !any_lane(stale))
    return summarize_untouched(logits, maxima, ids, edits, reach.lowered, summaries);
  Summary summary = summarize_batch(batch, maxima, id, detail, scale, summaries);
  if (!sparse || detail == kMass) return stale;
  unsigned at_top = spans_at_top(maxima, summary, id, detail);
  bool intact = in_group(ballot(at_top & ~reach.lowered));
  return stale | (!intact & (reach.lowered != 0));
}
