// Exact selection by rank: the best k tokens, or the token at which a count or a mass is reached.
// The whole block calls every function here that does not say otherwise.

// What to rank by: a token's value, or how close its level lies to `centre`. Ties go to the lower
// id either way.
struct Ranking {
  bool by_distance;
  float centre;

  INLINE float score(float z) const { return by_distance ? -fabsf(level(z) - centre) : z; }
  INLINE float best_score() const { return by_distance ? 0 : shared().view.top; }

  // The scores of a span. By distance, tokens below `floor` get none.
  INLINE Span scores(Span span, float floor) const {
    if (!by_distance) return span;
#pragma unroll
    for (int j = 0; j < kSpan; ++j) span.z[j] = span.z[j] >= floor ? score(span.z[j]) : -INF;
    return span;
  }
};

// Any thread: sorts the scores from `best` down to `worst` into `kBins` bins. The first round of a
// search bins by depth below the best, finely near it. Later rounds split float bit patterns.
struct Binning {
  float best, worst;
  int shift;  // -1 in the first round

  INLINE unsigned by_depth(float score) const {
    float depth = kFromProbs && best > 0
                      ? float(__float_as_int(best) - __float_as_int(fmaxf(score, 0))) * 0x1p-23f
                      : fmaxf(best - score, 0);
    return min((__float_as_uint(depth + 2) - __float_as_uint(2)) >> 14, kBins - 1u);
  }
  // A score below all those that `by_depth` puts before `bin`.
  INLINE float floor_before(unsigned bin) const {
    float depth = __uint_as_float(__float_as_uint(2) + (bin << 14)) - 2;
    if (bin >= kBins) return -INF;
    if (!kFromProbs) return best - depth;
    return __int_as_float(max(__float_as_int(best) - int(depth * 0x1p23f), 0));
  }
  INLINE unsigned by_bits(float score) const {
    return (unsigned(order_key(best)) - unsigned(order_key(score + 0.f))) >> shift;
  }
  INLINE bool covers(float score) const { return (score <= best) & (score >= worst); }

  // The range of scores in one bin, by bisection: lanes 0 to 15 seek one end, the rest the other.
  // One whole warp calls this.
  INLINE Binning range_of(unsigned bin) const {
    unsigned top = order_key(best + 0.f), low = 0, high = top - order_key(worst + 0.f) + 1;
    bin += lane() / 16;
#pragma unroll 1
    while (low < high) {  // `low` ends as the number of bit patterns before the bin
      unsigned middle = low + (high - low) / 2;
      float score = from_order_key(top - middle);
      bool before = (shift < 0 ? by_depth(score) : by_bits(score)) < bin;
      low = before ? middle + 1 : low, high = before ? high : middle;
    }
    unsigned first = __shfl_sync(kAllLanes, low, 0), end = __shfl_sync(kAllLanes, low, 16);
    return {from_order_key(top - first), from_order_key(top - end + 1), 0};
  }
};

// Any thread: adds the tokens of a span that `hits` marks to the unsorted list. `Shared::gathered`
// ends above `kListSize` if they did not all fit; a thread that has seen that sets `full`.
INLINE void gather(unsigned hits, const Span& span, const Span& scores, int id, bool& full) {
  if (!hits || full) return;
  Shared& sh = shared();
  int place = atomicAdd(&sh.gathered, __popc(hits));
  full = place + __popc(hits) > kListSize;
  if (full) return;
#pragma unroll
  for (int j = 0; j < kSpan; ++j) {
    long long key = order_key(scores.z[j] + 0.f) * (1ll << 32) | unsigned(kIntMax - id - j);
    if (hits >> j & 1) sh.list.key[place] = key, sh.list.value[place] = span.z[j];
    place += hits >> j & 1;
  }
}

// For each of n items, counts the items with a larger `key(item)`, and has one thread call
// `place(item, count)`. Four lanes share an item.
template <class Key, class Place>
INLINE void rank_all_pairs(int n, Key key, Place place) {
#pragma unroll 1
  for (int first = warp() * 8; first < n; first += kThreads / 4) {
    int item = first + lane() / 4, count = 0, j = lane() % 4;
    auto mine = key(item);
#pragma unroll 1
    for (; j + 28 < n; j += 32) {
#pragma unroll
      for (int i = 0; i < 32; i += 4) count += key(j + i) > mine;
    }
#pragma unroll
    for (int i = 0; i < 28; i += 4)
      count += (j + i < n) & (key((j + i) % unsigned(kListSize)) > mine);
    count += __shfl_xor_sync(kAllLanes, count, 1);
    count += __shfl_xor_sync(kAllLanes, count, 2);
    if (item < n && lane() % 4 == 0) place(item, count);
  }
  __syncthreads();
}

// Puts the n gathered tokens, and their weights, in rank order.
INLINE void sort_list(int n) {
  auto& list = shared().list;
  const Kept& kept = shared().kept;
  Weigher weigher = view_weigher();
  rank_all_pairs(
      n, [&](int item) { return list.key[item]; },
      [&](int item, int rank) {
        Token token = {list.value[item], kIntMax - int(list.key[item])};
        list.token[rank] = token;
        list.weight[rank] =
            token.id == kept.clipped_id ? kept.clipped_weight : weigher(token.value);
      });
}

// Lists the spans of some listed tiles in which a token may reach `floor`, from place `base` of
// their running count. It reads logits as they are stored, and leaves the edits to these spans.
INLINE void list_spans(int begin, int end, float floor, int base) {
  Shared& sh = shared();
#pragma unroll 1
  for (int i = begin + warp(); i < end; i += kAhead * kWarps) {
    BatchIds spans;
    auto& ids = spans.of;
    listed_ids(i, end, ids);
    Batch batch = is_aligned(sh.view.logits)
                      ? load_stored(ids)
                      : load_ragged_batch(sh.view.logits, sh.row.vocab, spans);
    unsigned hits = sh.view.edits ? reach_of(sh.view.edits, ids).changed : 0;
#pragma unroll
    for (int u = 0; u < kAhead; ++u) hits |= !(packed_max(batch.of[u]) < floor) << u;
    hits &= (2 << min(unsigned(end - 1 - i) / kWarps, kAhead - 1u)) - 1;
    if (!hits) continue;
    int place = atomicAdd(&sh.spans_listed, __popc(hits)) - base;
#pragma unroll
    for (int u = 0; u < kAhead; ++u)
      if (hits >> u & 1) sh.list.spans[place++] = ids[u];
  }
}

// Gathers and sorts the kept tokens of the listed tiles that rank at or before `last`. Returns
// their number, or -1 if the list cannot hold them. `gathered` and `spans_listed` must be 0.
INLINE int list_through(Token last, int tiles) {
  Shared& sh = shared();
  int n = 0;
  if (tiles > kListSize && last.id == kIntMax) n = kIntMax;
  last.value = fmaxf(last.value, -kFloatMax);
  bool full = false;
#pragma unroll 1
  for (int begin = 0, base = 0; begin < tiles && n <= kListSize; begin += kRoundTiles) {
    list_spans(begin, min(begin + kRoundTiles, tiles), fmaxf(last.value, sh.kept.floor), base);
    __syncthreads();
    int spans = sh.spans_listed - base;
#pragma unroll 1
    for (int i = threadIdx.x; i < spans; i += kThreads) {
      int id = sh.list.spans[i];
      Span span = read_span(id);
      unsigned hits = 0;
#pragma unroll
      for (int j = 0; j < kSpan; ++j) hits |= ranks_within(span.z[j], id + j, last) << j;
      gather(hits, span, span, id, full);
    }
    __syncthreads();
    base += spans, n = sh.gathered;
  }
  sort_list(n <= kListSize ? n : 0);
  return n <= kListSize ? n : -1;
}

// A value that at least k tokens reach: a little below the k-th largest tile maximum, or -inf if
// too few tiles hold a token. The maxima must be those of the kept set, but for a floor.
INLINE float bound_rank(int k) {
  Shared& sh = shared();
  constexpr int kPerLane = kCoarseBins / 32, kMerged = kBins / kCoarseBins;
  Binning binning = {sh.view.top, 0, -1};
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    float top = sh.tiles[own_tile(i)].top;
    if (top > -INF) atomicAdd(&sh.coarse[binning.by_depth(top) / kMerged], 1u);
  }
  __syncthreads();
  if (warp() == 0) {
    int through[kPerLane];
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
      through[j] = sh.coarse[lane() * kPerLane + j] + (j ? through[j - 1] : 0);
      sh.coarse[lane() * kPerLane + j] = 0;
    }
    int left = k - warp_inclusive_sum(through[kPerLane - 1]) + through[kPerLane - 1],
        short_bins = 0;
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) short_bins += through[j] < left;
    unsigned bins = __reduce_add_sync(kAllLanes, short_bins) + 1;
    if (lane() == 0) sh.bound = binning.floor_before(bins * kMerged);
  }
  __syncthreads();
  return sh.bound;
}

// Lists at least the best k kept tokens, or with k = 0 those through `last`, as `list_through`
// does.
NOINLINE int list_leaders(int k, Token last = {}) {
  Shared& sh = shared();
  if (threadIdx.x == 0) sh.gathered = sh.spans_listed = sh.tiles_listed = 0;
  if (k == 0) {
    publish(sh.tiles_listed, list_tiles(last.value));
  } else {  // the order of the tiles does not matter here, so they are listed the quick way
    last = {fmaxf(fmaxf(bound_rank(k), sh.kept.floor), -kFloatMax), kIntMax};
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      if (sh.tiles[own_tile(i)].top >= last.value)
        sh.listed[atomicAdd(&sh.tiles_listed, 1)] = own_tile(i);
    __syncthreads();
  }
  return list_through(last, sh.tiles_listed);
}

// The last token whose predecessors amount to less than a target, and what is left of the target
// for it. The id is -1 if no token was in reach.
struct Cut {
  Token token;
  float rest;
};

constexpr float kFixedOne = 0x1p40f;  // the best token's weight in a histogram

// Any thread: adds to a bin. Shared memory has no quick 64-bit atomics.
INLINE void add_to_bin(unsigned bin, Fixed amount) {
  auto& histogram = shared().histogram;
  unsigned low = amount, high = amount >> 32;
  high += atomicAdd(&histogram.low[bin], low) > ~low;
  if (high) atomicAdd(&histogram.high[bin], high);
}

// Fills the histogram with the count or mass of the kept tokens from `floor` up.
NOINLINE void fill_histogram(float floor, bool by_mass, Ranking ranking, Binning binning) {
  auto& histogram = shared().histogram;
  __syncthreads();
#pragma unroll
  for (int b = 0; b < kBins; b += kThreads)
    histogram.low[b + threadIdx.x] = histogram.high[b + threadIdx.x] = 0;
  Weigher weigher = view_weigher();
  // A thread adds up spans that fall in one bin by itself: rows of equal logits would otherwise
  // queue at one address.
  unsigned run_bin = 0;
  Fixed run = 0;
  visit_listed(0, list_tiles(floor), [&](const Span& span, int id) {
    if (span_max(span) < floor) return;
    Span scores = ranking.scores(span, floor);
    unsigned bins[kSpan], differ = 0;
    if (binning.shift < 0) {
#pragma unroll
      for (int j = 0; j < kSpan; ++j)
        bins[j] = scores.z[j] >= binning.worst ? binning.by_depth(scores.z[j]) : kBins;
    } else {
#pragma unroll
      for (int j = 0; j < kSpan; ++j)
        bins[j] = binning.covers(scores.z[j]) ? binning.by_bits(scores.z[j]) : kBins;
    }
    if (!by_mass) {
#pragma unroll
      for (int j = 0; j < kSpan; ++j)
        if (bins[j] < kBins) atomicAdd(&histogram.low[bins[j]], 1u);
      return;
    }
    Span weights = kept_weights(span, id, weigher);
#pragma unroll
    for (int j = 1; j < kSpan; ++j) differ |= bins[j] ^ bins[0];
    if (differ) {
#pragma unroll
      for (int j = 0; j < kSpan; ++j)
        if (bins[j] < kBins) add_to_bin(bins[j], __float2ull_rn(weights.z[j] * kFixedOne));
    } else if (bins[0] < kBins) {
      if (bins[0] != run_bin && run) add_to_bin(run_bin, run), run = 0;
      run_bin = bins[0];
      run += __float2ull_rn(span_sum(weights) * kFixedOne);
    }
  });
  if (run) add_to_bin(run_bin, run);
  __syncthreads();
}

// Gathers the tokens whose scores lie in `range`, leaves their number per tile in place of the
// tiles' masses, and returns the binning that splits just the scores that occur.
NOINLINE Binning probe(Binning range, float floor, Ranking ranking) {
  Shared& sh = shared();
  if (threadIdx.x == 0) sh.gathered = 0, sh.view.measured = false;
  float best = -INF, worst = INF;
  bool full = false;
  visit_listed(0, list_tiles(floor, true), [&](const Span& span, int id) {
    Span scores = ranking.scores(span, floor);
    unsigned hits = 0;
#pragma unroll
    for (int j = 0; j < kSpan; ++j) hits |= range.covers(scores.z[j]) << j;
    if (hits) {
#pragma unroll
      for (int j = 0; j < kSpan; ++j)
        if (hits >> j & 1) best = fmaxf(best, scores.z[j]), worst = fminf(worst, scores.z[j]);
      gather(hits, span, scores, id, full);
    }
    int count = __reduce_add_sync(kAllLanes, __popc(hits));
    if (lane() == 0) sh.tiles[unsigned(id) / kTile].mass = count;
  });
  best = block_max(best) + 0.f, worst = block_min(worst) + 0.f;
  unsigned width = unsigned(order_key(best)) - unsigned(order_key(worst));
  return {best, worst, max(32 - __clz(width) - 11, 0)};
}
static_assert(kBins == 1 << 11);

// The n-th token (from 0) with exactly this score, given their number per tile from `probe`.
NOINLINE Token find_tied(int n, float score, Ranking ranking) {
  Shared& sh = shared();
  if (threadIdx.x == 0) sh.drawn = {0, -1};
  Found found = block_find(&sh.tiles[0].mass, 2, sh.row.tiles, 0, n, false);
  n = min(n - int(found.before), int(found.term) - 1);
  if (warp() == 0 && found.index >= 0) {
    int id = span_id(found.index), count = 0;
    Span span = read_span(id);
#pragma unroll
    for (int j = 0; j < kSpan; ++j) count += ranking.score(span.z[j]) == score;
    int place = warp_inclusive_sum(count) - count;
#pragma unroll
    for (int j = 0; j < kSpan; ++j)
      if (ranking.score(span.z[j]) == score && place++ == n) sh.drawn = {span.z[j], id + j};
  }
  __syncthreads();
  Token token = sh.drawn;
  __syncthreads();
  return token;
}

// The general selection: finds where the count or the mass of the kept tokens reaches `target`.
// Tokens below `floor` must lie beyond that point. Each round takes two passes, and narrows the
// search to one bin, until that fits the list or holds a single score. One round is the rule; five
// tell any two floats apart.
NOINLINE Cut find_cut(double target, bool by_mass, float floor, Ranking ranking = {}) {
  Shared& sh = shared();
  floor = fmaxf(floor, -kFloatMax);
  double unit = by_mass ? kFixedOne : 1;
  Binning binning = {ranking.best_score(), ranking.by_distance ? -kFloatMax : floor, -1};
#pragma unroll 1
  for (int round = 0; round < 5; ++round) {
    fill_histogram(floor, by_mass, ranking, binning);
    if (warp() == 0) {
      auto sum = [&](int b) { return sh.histogram.high[b] * 0x1p32 + sh.histogram.low[b]; };
      Found found = warp_find(kBins, sum, 0, target * unit, true);
      if (lane() == 0) sh.found = found;
    }
    Found bin = share_found();
    if (bin.index < 0) break;
    target -= bin.before / unit;
    Binning range = binning.range_of(bin.index);
    if (!ranking.by_distance) floor = range.worst;
    binning = probe(range, floor, ranking);
    int n = sh.gathered;
    if (n <= kListSize) {
      sort_list(n);
      if (n == 0) break;
      Found found = {int(fmin(target, double(n))) - 1, target - 1};
      if (by_mass) found = block_find(sh.list.weight, 1, n, 0, target, true);
      Cut cut = {sh.list.token[max(found.index, 0)], float(target - found.before)};
      __syncthreads();
      return cut;
    }
    if (binning.best == binning.worst) {
      // By distance, tied tokens may differ in weight; callers then keep them all and need no id.
      double each = by_mass && !ranking.by_distance ? view_weigher()(binning.best) : 1;
      int before = fmin(ceil(target / each) - 1, double(kIntMax));
      return {find_tied(before, binning.best, ranking), float(target - before * each)};
    }
  }
  return {{-INF, -1}, 0};
}

// The k-th best kept token, or the last if there are fewer.
NOINLINE Token find_rank(int k) { return find_cut(k, false, bound_rank(k)).token; }

// Puts the best k <= kListSize kept tokens at the head of the list, and returns how many there are.
INLINE int list_best(int k) {
  int n = list_leaders(k);
  if (n < 0) n = list_leaders(0, find_rank(k));
  return max(min(n, k), 0);
}
