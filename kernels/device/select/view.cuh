// The kept set of a row, and passes over it. One block does all of this, after the scan.
//
// A pass reads only the tiles whose maximum shows that they matter. Filters work by narrowing:
// `raise_floor`, `keep_through` and `keep_from`. Unless it says otherwise, a function here is
// called by the whole block, and returns the same to every thread.

#include "core/reduce.cuh"
#include "scan/scan.cuh"

INLINE SoftmaxScale view_softmax() { return SoftmaxScale(shared().view.top, shared().view.scale); }

// The scan's summaries of a thread's own tiles.
struct OwnTiles {
  Summary of[kOwn];

  INLINE explicit OwnTiles(const Summary* summaries) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      of[i] = {-INF, 0};
      if (own_tile(i) < shared().row.tiles) of[i] = global(summaries)[own_tile(i)];
    }
  }

  // One whole warp.
  INLINE float warp_top() const {
    float top = of[0].top;
#pragma unroll
    for (int i = 1; i < kOwn; ++i) top = max_nan(top, of[i].top);
    return warp_max(top);
  }

  // The row's maximum (a NaN if there is one), and with `kBestId` the lowest id that has it. The
  // block must pass a barrier before it reuses `scratch`, which has a place for each warp.
  INLINE Token best(Detail detail, Token* scratch) const {
    Token best = {warp_top(), kIntMax};
    if (detail == kBestId) {
#pragma unroll
      for (int i = kOwn - 1; i >= 0; --i)
        if (of[i].top == best.value) best.id = __float_as_int(of[i].mass);
      best.id = warp_min(best.id);
    }
    if (lane() == 0) scratch[warp()] = best;
    __syncthreads();
    best = scratch[lane() % kWarps];
    float top = warp_max(best.value);
    if (detail != kBestId) return {top, -1};
    return {top, warp_min(best.value == top ? best.id : kIntMax)};
  }
};

// Starts a view from the scan's summaries, with every token kept. Returns `OwnTiles::best`.
INLINE Token open_view(const Logit* logits, LayerBits edits, float scale, Detail detail,
                       const Summary* summaries) {
  Shared& sh = shared();
  OwnTiles own(summaries);
  Token best = own.best(detail, reinterpret_cast<Token*>(sh.partial));
  float top = best.value;
  if (threadIdx.x == kThreads - 1) {
    sh.view = {logits, edits,           top,   scale, !edits && is_aligned(logits),
               false,  detail == kMass, false, -1};
    sh.kept = {{-INF, kIntMax}, -1, 0, 0, -INF, {INF, 0}};
  }
  if (threadIdx.x < kCoarseBins) sh.coarse[threadIdx.x] = 0;
  SoftmaxScale softmax(top, scale);
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    sh.tiles[own_tile(i)] = {own.of[i].top, own.of[i].mass * softmax(own.of[i].top)};
  __syncthreads();
  return best;
}

// Any thread: whether the token (z, id) ranks at or before `place`.
INLINE bool ranks_within(float z, int id, Token place) {
  return (z > place.value) | ((z == place.value) & (id <= place.id));
}

// Any thread: a span with -inf for every token that is out.
NOINLINE Span narrowed_span(Span span, int id) {
  Kept kept = shared().kept;
  if (kept.last.value > -INF) {
#pragma unroll
    for (int j = 0; j < kSpan; ++j)
      if (!ranks_within(span.z[j], id + j, kept.last)) span.z[j] = -INF;
  }
  if (unsigned(kept.clipped_id - id) < kSpan) {
#pragma unroll
    for (int j = 0; j < kSpan; ++j)
      if (id + j == kept.clipped_id) span.z[j] = kept.clipped_value;
  }
  if (kept.floor > -INF) {
#pragma unroll
    for (int j = 0; j < kSpan; ++j)
      if (span.z[j] < kept.floor) span.z[j] = -INF;
  }
  if (kept.first.value < INF) {
#pragma unroll
    for (int j = 0; j < kSpan; ++j)
      if (ranks_within(span.z[j], id + j + 1, kept.first)) span.z[j] = -INF;
  }
  return span;
}

// Any thread: a span as the view shows it.
INLINE Span read_span(int id) {
  const View& view = shared().view;
  Span span = view.direct & (id + kSpan <= shared().row.vocab)
                  ? unpack(load_aligned<false>(view.logits, kIntMax, id))
                  : edited_span(view.logits, view.edits, id);
  return view.narrowed ? narrowed_span(span, id) : span;
}

// Any thread.
NOINLINE float value_in_view(int id) { return element(read_span(id & -kSpan), id % kSpan); }

// Any thread: the weights of a span of the view.
INLINE Span kept_weights(const Span& span, int id, const SoftmaxScale& softmax) {
  const Kept& kept = shared().kept;
  Span weights = weigh(span, softmax);
  if (unsigned(kept.clipped_id - id) < kSpan) {
#pragma unroll
    for (int j = 0; j < kSpan; ++j)
      if (id + j == kept.clipped_id && span.z[j] > -INF) weights.z[j] = kept.clipped_weight;
  }
  return weights;
}

INLINE int span_id(int tile) { return tile * kTile + lane() * kSpan; }

// One whole warp: the first ids of its spans of the queued tiles `i`, `i + kWarps` and so on. Those
// from `end` on repeat the last.
INLINE void queued_ids(int i, int end, int (&ids)[kAhead]) {
#pragma unroll
  for (int u = 0; u < kAhead; ++u)
    ids[u] = span_id(shared().tile_queue[min(i + u * kWarps, end - 1)]);
}

// Any thread: spans of an aligned view, as they are stored and not trimmed.
INLINE Batch load_stored(const int (&ids)[kAhead]) {
  Batch batch;
#pragma unroll
  for (int u = 0; u < kAhead; ++u)
    batch.of[u] = load_aligned<false>(shared().view.logits, shared().row.vocab, ids[u]);
  return batch;
}

// One whole warp: asks for the same tiles as `queued_ids`.
NOINLINE void prefetch_queued(int i, int end) {
  const Shared& sh = shared();
#pragma unroll 1
  for (end = min(end, i + kAhead * kWarps); i < end; i += kWarps)
    prefetch_tile(sh.view.logits, sh.row.vocab, sh.view.edits, span_id(sh.tile_queue[i]));
}

// Deals the queued tiles from `begin` to `end` out to the warps. A whole warp calls
// `visit(span, id)` for each, with every lane's span of the view and its first id. No barrier.
template <class Visit>
INLINE void visit_queued(int begin, int end, Visit visit) {
  const Shared& sh = shared();
  bool direct = sh.view.direct, narrowed = sh.view.narrowed;
  int vocab = sh.row.vocab;
#pragma unroll 1
  for (int i = begin + warp(); i < end;) {
    Batch batch = {};
    if (direct) {
      int ids[kAhead];
      queued_ids(i, end, ids);
      batch = load_stored(ids);
    } else {
      prefetch_queued(i, end);
    }
    // Not unrolled, to keep the code small: the batch moves up through its registers instead.
#pragma unroll 1
    for (int stop = min(i + kAhead * kWarps, end); i < stop; i += kWarps) {
      int id = span_id(sh.tile_queue[i]);
      Span span = unpack(batch.of[0]);
      if (!direct | (id + kSpan > vocab)) span = edited_span(sh.view.logits, sh.view.edits, id);
#pragma unroll
      for (int u = 1; u < kAhead; ++u) batch.of[u - 1] = batch.of[u];
      if (narrowed) span = narrowed_span(span, id);
      visit(span, id);
    }
  }
}

// `visit_queued` from 0 for a direct view that is not narrowed, in the same order. This one is
// unrolled, for passes over most of a row.
template <class Visit>
INLINE void visit_stored(int end, Visit visit) {
  int vocab = shared().row.vocab;
#pragma unroll 1
  for (int i = warp(); i < end; i += kAhead * kWarps) {
    int ids[kAhead];
    queued_ids(i, end, ids);
    Batch batch = load_stored(ids);
    sync_warp();  // or the compiler saves registers by loading one span at a time
#pragma unroll
    for (int u = 0; u < kAhead; ++u) {
      trim(batch.of[u], vocab - ids[u]);
      if (i + u * kWarps < end) visit(unpack(batch.of[u]), ids[u]);
    }
  }
}

// Queues the tiles that may hold a kept token of at least `floor`, in an order that does not depend
// on timing, and returns their number. With `clear_others`, the rest lose their mass: it becomes
// -0, which tells them from tiles whose kept tokens are too light for a float.
NOINLINE int queue_tiles(float floor, bool clear_others = false) {
  Shared& sh = shared();
  Token last = sh.kept.last;
  int clipped_tile = sh.kept.clipped_id >> 8, place = 0, count = 0;
  floor = fmaxf(fmaxf(floor, sh.kept.floor), -kFloatMax);
  bool chosen[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    int t = own_tile(i);
    float top = sh.tiles[t].top;
    chosen[i] = (top >= floor) & (ranks_within(top, t * kTile, last) | (t == clipped_tile));
    if (!chosen[i] & clear_others) sh.tiles[t].mass = -0.f;
    unsigned bits = ballot(chosen[i]);
    place += __popc(bits & ((1u << lane()) - 1));
    count += __popc(bits);
  }
  int* counts = reinterpret_cast<int*>(sh.partial);
  if (lane() == 0) counts[warp()] = count;
  __syncthreads();
  count = lane() < kWarps ? counts[lane()] : 0;
  int sums = warp_count(count << 16 | (lane() < warp() ? count : 0));
  place += sums & 0xffff;
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    if (chosen[i]) sh.tile_queue[place++] = own_tile(i);
  __syncthreads();
  return sums >> 16;
}
static_assert(kTile == 1 << 8);

// Any thread: whether the shortlist holds the whole kept set.
INLINE bool shortlist_is_whole() {
  const Shared& sh = shared();
  return kShortlistSize && sh.view.shortlisted &&
         sh.shortlist.floor <= fmaxf(fmaxf(sh.kept.floor, sh.kept.last.value), -kFloatMax);
}

// Any thread: `narrowed_span` for one token.
INLINE Token narrowed_token(Token token, const Kept& kept) {
  bool within = ranks_within(token.value, token.id, kept.last);
  if (token.id == kept.clipped_id) within = true, token.value = kept.clipped_value;
  within &= (token.value >= kept.floor) & !ranks_within(token.value, token.id + 1, kept.first);
  return {within ? token.value : -INF, token.id};
}

// Deals the shortlist out to the threads, which call `visit(token, weight)` for those that are
// kept. No barrier.
template <class Visit>
INLINE void visit_shortlist(Visit visit) {
  const Shortlist& list = shared().shortlist;
  Kept kept = shared().kept;
  SoftmaxScale softmax = view_softmax();
  // Mostly one bound tells what is kept.
  bool plain = (kept.clipped_id < 0) & (kept.first.value == INF);
  Token last = kept.floor > kept.last.value ? Token{kept.floor, kIntMax} : kept.last;
#pragma unroll 1
  for (const Token *next = list.of + threadIdx.x, *end = list.of + list.size; next < end;
       next += kThreads) {
    Token token = *next;
    if (plain) {
      if (!ranks_within(token.value, token.id, last)) continue;
    } else if (token = narrowed_token(token, kept); !(token.value > -INF)) {
      continue;
    }
    visit(token, token.id == kept.clipped_id ? kept.clipped_weight : softmax(token.value));
  }
}

template <class Change>
INLINE void narrow(Change change) {
  Shared& sh = shared();
  __syncthreads();
  if (threadIdx.x == 0) {
    change(sh.kept);
    sh.view.narrowed = true;
    sh.view.measured = false;
  }
  __syncthreads();
}

// Removes the tokens below `floor`.
INLINE void raise_floor(float floor) {
  narrow([&](Kept& kept) { kept.floor = fmaxf(kept.floor, floor); });
}

// Removes the tokens that rank before `first`.
INLINE void keep_from(Token first) {
  narrow([&](Kept& kept) { kept.first = first; });
}

// Removes the tokens that rank after `last`, a kept token. If `weight` is above 0, that is all the
// weight that `last` keeps.
INLINE void keep_through(Token last, float weight = 0) {
  narrow([&](Kept& kept) {
    kept.last = last;
    kept.floor = -INF;  // implied from now on, and the clipped value may lie below it
    if (weight > 0) {
      kept.clipped_id = last.id;
      kept.clipped_weight = weight;
      kept.clipped_value = fminf(view_softmax().value_at(weight), last.value);
    }
  });
}
