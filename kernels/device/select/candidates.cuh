// The quick selection: gathers the few tokens that can be among the best k, and sorts them.
//
// Each tile's maximum is a token, so at least k tokens reach the k-th largest maximum, and no token
// below it can be among the best k. Say k = 2, and the tiles' maxima are 3, 9, 1 and 7. The bound
// is 7, so only the second and the fourth tile are read again. Their tokens of at least 7, perhaps
// 9, 8 and 7, are the candidates. Each finds its rank by counting those that beat it, which takes
// one barrier where a sort takes many. If there are too many candidates, rank.cuh finds the bound.
//
// The whole block calls every function here that does not say otherwise. Most steps wait for this
// code, so it avoids branches, and compares keys by their carries.

#include "select/bins.cuh"
#include "select/view.cuh"

// Any thread.
INLINE Key key_of(float score, int id) {
  return Key(order_key(score + 0.f) ^ ~kIntMax) << 32 | unsigned(kIntMax - id);
}

INLINE int id_of(Key key) { return kIntMax - int(key); }

struct SpanKeys {
  Key of[kSpan];

  INLINE SpanKeys(const Span& scores, int id) {
#pragma unroll
    for (int j = 0; j < kSpan; ++j) of[j] = key_of(scores.z[j], id + j);
  }
};

// Leaves no candidate. The block must pass a barrier before it gathers.
INLINE void clear_candidates() {
  Shared& sh = shared();
  if (threadIdx.x == 0) sh.gathered = sh.queued_spans = 0;
  if (threadIdx.x < kMaxCandidates) sh.candidates.key[threadIdx.x] = 0;
}

// Any thread: adds the tokens of a span that `hits` marks to the unsorted candidates.
// `Shared::gathered` ends above `kMaxCandidates` if they did not all fit; a thread that has seen
// that sets `full`.
INLINE void gather(const bool (&hits)[kSpan], const Span& span, const SpanKeys& keys, bool& full) {
  Shared& sh = shared();
  int count = 0;
#pragma unroll
  for (int j = 0; j < kSpan; ++j) count += hits[j];
  if (!count || full) return;
  int place = reserve(sh.gathered, count);
  full = place + count > kMaxCandidates;
  if (full) return;
#pragma unroll
  for (int j = 0; j < kSpan; ++j) {
    if (hits[j]) sh.candidates.key[place] = keys.of[j], sh.candidates.value[place] = span.z[j];
    place += hits[j];
  }
}

// For each of n items, counts the others that come before it, and has one thread call
// `place(index, item, count)`. `tally(count, other, other's index, item)` returns the new count,
// and also sees the array's items up to the next multiple of 32. Four lanes share an item. No
// barrier.
template <class Item, class Tally, class RowBlock>
INLINE void rank_all_pairs(const Item* items, int n, Tally tally, RowBlock place) {
  struct alignas(16) Pair {
    Item first, second;
  };
#pragma unroll 1
  for (int first = warp() * 8; first < n; first += kThreads / 4) {
    int index = first + lane() / 4, j = lane() % 4 * 2, count = 0, more = 0;
    Item item = items[index];
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < 4; ++i, j += 8) {
        Pair pair = *reinterpret_cast<const Pair*>(items + j);
        count = tally(count, pair.first, j, item), more = tally(more, pair.second, j + 1, item);
      }
    } while ((j & -32) < n);
    count += more;
    count += shuffle_xor(count, 1);
    count += shuffle_xor(count, 2);
    if (index < n && lane() % 4 == 0) place(index, item, count);
  }
}

// `rank_all_pairs` over the keys of n candidates, from the largest down.
template <class RowBlock>
INLINE void rank_keys(int n, RowBlock place) {
  auto tally = [](int count, Key other, int, Key key) { return add_if_above(count, other, key); };
  rank_all_pairs(shared().candidates.key, n, tally, place);
}

// Puts the n gathered tokens, and their weights, in rank order.
INLINE void sort_candidates(int n) {
  auto& candidates = shared().candidates;
  int clipped_id = shared().kept.clipped_id;
  float clipped_weight = shared().kept.clipped_weight;
  SoftmaxScale softmax = view_softmax();
  rank_keys(n, [&](int index, Key key, int rank) {
    Token token = {candidates.value[index], id_of(key)};
    candidates.token[rank] = token;
    candidates.weight[rank] = token.id == clipped_id ? clipped_weight : softmax(token.value);
  });
  __syncthreads();
}

// A group of lanes reads a tile, as in the scan.
constexpr int kRoundTiles = kThreads / kGroup;
static_assert(kRoundTiles * 32 <= kMaxQueuedSpans);

// Any thread: a bit for each of its spans of a tile in which a token may reach `floor`. It reads
// logits as they are stored, and leaves the edits to these spans.
INLINE unsigned spans_reaching(float floor, const BatchIds& spans) {
  Shared& sh = shared();
  const Logit* logits = sh.view.logits;
  LayerBits edits = sh.view.edits;
  unsigned hits = 0;
  int vocab = sh.row.vocab;
  const auto& ids = spans.of;
  // Streaming loads, or these tiles would crowd those that are being scanned out of the cache.
  Batch batch = is_aligned(logits) & (unsigned(ids[0]) / kTile < unsigned(vocab) / kTile)
                    ? load_batch(logits, kIntMax, ids[0])
                    : load_ragged_batch(logits, vocab, spans);
  if (edits & ~kMaskLayers) {
    hits = reach_of(edits, ids).changed;
    prefetch_edits(edits, ids);
  }
#pragma unroll
  for (int u = 0; u < kAhead; ++u) hits |= !(packed_max(batch.of[u]) < floor) << u;
  return hits;
}

INLINE BatchIds spans_of(int tile) { return batch_ids(tile * kTile + lane() % kGroup * kSpan); }

// Any thread: adds those spans to `Shared::gathering`, whose first has the number `base`.
INLINE void queue_spans(int tile, float floor, int base) {
  Shared& sh = shared();
  BatchIds ids = spans_of(tile);
  unsigned hits = spans_reaching(floor, ids);
  if (!hits) return;
  int place = reserve(sh.queued_spans, __popc(hits)) - base;
#pragma unroll
  for (int u = 0; u < kAhead; ++u) {
    if (hits >> u & 1) sh.gathering.spans[place] = ids.of[u];
    place += hits >> u & 1;
  }
}

// After `clear_candidates`: gathers and sorts the kept tokens of the queued tiles that rank at or
// before `last`. Returns their number, or -1 if they are too many.
INLINE int gather_through(Token last, int tiles) {
  Shared& sh = shared();
  Key least = key_of(last.value, last.id);
  int n, begin = 0, base = 0;
  bool full = false;
#pragma unroll 1
  do {
    if (int i = begin + threadIdx.x / kGroup; i < tiles)
      queue_spans(sh.tile_queue[i], last.value, base);
    __syncthreads();
    int spans = sh.queued_spans - base;
#pragma unroll 1
    for (int i = threadIdx.x; i < spans; i += kThreads) {
      int id = sh.gathering.spans[i];
      Span span = read_span(id);
      SpanKeys keys(span, id);
      bool hits[kSpan];
#pragma unroll
      for (int j = 0; j < kSpan; ++j) hits[j] = keys.of[j] >= least;
      gather(hits, span, keys, full);
    }
    __syncthreads();
    begin += kRoundTiles, base += spans, n = sh.gathered;
  } while (begin < tiles && n <= kMaxCandidates);
  sort_candidates(n <= kMaxCandidates ? n : 0);
  return n <= kMaxCandidates ? n : -1;
}

// A value that at least k tokens reach: a little below the k-th largest tile maximum, or -inf if
// too few tiles hold a token. The maxima must be those of the kept set, but for a floor.
INLINE float bound_rank(int k) {
  Shared& sh = shared();
  constexpr int kPerLane = kCoarseBins / 32, kMerged = kBins / kCoarseBins;
  Binning binning = {sh.view.top, 0, -1};
  if (own_tile(0) < kMaxTiles) {
    unsigned bins[kOwn];  // an empty tile falls in the last, which bounds nothing
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      float top = sh.tiles[own_tile(i)].top;
      bins[i] = top > -INF ? binning.by_depth(top) / kMerged : kCoarseBins - 1;
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) atomicAdd(&sh.coarse[bins[i]], 1u);
  }
  __syncthreads();
  if (warp() == 0) {
    int through[kPerLane];
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
      through[j] = sh.coarse[lane() * kPerLane + j] + (j ? through[j - 1] : 0);
      sh.coarse[lane() * kPerLane + j] = 0;
    }
    int left = k - warp_inclusive_sum(through[kPerLane - 1]) + through[kPerLane - 1];
    unsigned short_bins = 0;
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) short_bins += unsigned(through[j] - left) >> 31;
    unsigned bins = warp_count(short_bins) + 1;
    if (lane() == 0) sh.bound = binning.floor_before(bins * kMerged);
  }
  __syncthreads();
  return sh.bound;
}

// Any thread: adds each of its own tiles i for which `chosen(i)` to `Shared::tile_queue`, in any
// order.
template <class Chosen>
INLINE void queue_own_tiles(int& queued, Chosen chosen) {
  int count = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) count += chosen(i);
  if (!count) return;
  int place = reserve(queued, count);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (chosen(i)) shared().tile_queue[place] = own_tile(i);
    place += chosen(i);
  }
}

// Gathers at least the best k kept tokens, or with k = 0 those through `last`, as `gather_through`
// does. It gives up, with -1, if they lie in more than `most_tiles` tiles.
NOINLINE int gather_leaders(int k, Token last = {}, int most_tiles = kMaxCandidates) {
  Shared& sh = shared();
  if (threadIdx.x == 0) sh.queued_tiles = 0;
  if (k) {
    last = {bound_rank(k), kIntMax};
  } else {
    __syncthreads();
  }
  if (float floor = fmaxf(sh.kept.floor, -kFloatMax); last.value < floor) last = {floor, kIntMax};
  bool chosen[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    chosen[i] = ranks_within(sh.tiles[own_tile(i)].top, own_tile(i) * kTile, last);
  queue_own_tiles(sh.queued_tiles, [&](int i) { return chosen[i]; });
  clear_candidates();
  __syncthreads();
  int tiles = sh.queued_tiles;
  if (tiles <= most_tiles) return gather_through(last, tiles);
  __syncthreads();
  return -1;
}
