// Exact selection by rank: the best k tokens, or the token at which a count or a mass is reached.
// The whole block calls every function here that does not say otherwise.

// What to rank by: a token's value, or how close its level lies to `centre`. Ties go to the lower
// id either way.
struct Ranking {
  bool by_distance;
  float centre;

  INLINE float score(float z) const { return by_distance ? -fabsf(level(z) - centre) : z; }
  INLINE float best_score() const { return by_distance ? 0 : shared().view.top; }
};

// Any thread: sorts scores into `kBins` bins, the best first. The first round of a search bins by
// depth below the best score, finely near it. Later rounds split a range of float bit patterns.
struct Binning {
  float best, worst;
  int shift;  // -1 in the first round

  INLINE int by_depth(float score) const {
    float depth = kFromProbs && best > 0
                      ? float(__float_as_int(best) - __float_as_int(fmaxf(score, 0))) * 0x1p-23f
                      : fmaxf(best - score, 0);
    return min((__float_as_int(depth + 2) - __float_as_int(2)) >> 14, kBins - 1);
  }
  INLINE int operator()(float score) const {
    if (shift < 0) return by_depth(score);
    return (unsigned(order_key(best)) - unsigned(order_key(score + 0.f))) >> shift;
  }
  INLINE bool covers(float score) const { return score <= best && score >= worst; }
};

// Any thread: adds the tokens of a span that `hits` marks to the unsorted list. `Shared::gathered`
// ends above `kListSize` if they did not all fit; a thread that has seen that sets `full`.
INLINE void gather(unsigned hits, const Span& span, int id, const Ranking& ranking, bool& full) {
  if (!hits || full) return;
  Shared& sh = shared();
  int place = atomicAdd(&sh.gathered, __popc(hits));
  full = place + __popc(hits) > kListSize;
  if (full) return;
  for (; hits; hits &= hits - 1, ++place) {
    int j = __ffs(hits) - 1;
    float z = span.z[0];
#pragma unroll
    for (int i = 1; i < kSpan; ++i) z = i == j ? span.z[i] : z;
    sh.list.key[place] = order_key(ranking.score(z) + 0.f) * (1ll << 32) + (kIntMax - id - j);
    sh.list.value[place] = z;
  }
}

// For each of n items, counts the items j for which `precedes(j, item)` holds, and has one thread
// call `place(item, count)`. Four lanes share an item.
template <class Precedes, class Place>
INLINE void rank_all_pairs(int n, Precedes precedes, Place place) {
  for (int first = warp() * 8; first < n; first += kThreads / 4) {
    int item = first + lane() / 4, count = 0;
    if (item < n) {
#pragma unroll 4
      for (int j = lane() % 4; j < n; j += 4) count += precedes(j, item);
    }
    count += __shfl_xor_sync(kAllLanes, count, 1);
    count += __shfl_xor_sync(kAllLanes, count, 2);
    if (item < n && lane() % 4 == 0) place(item, count);
  }
  __syncthreads();
}

// Puts the n gathered tokens, and their weights, in rank order.
NOINLINE void sort_list(int n) {
  auto& list = shared().list;
  const Kept& kept = shared().kept;
  Weigher weigher = view_weigher();
  rank_all_pairs(
      n, [&](int j, int item) { return list.key[j] > list.key[item]; },
      [&](int item, int rank) {
        Token token = {list.value[item], kIntMax - int(list.key[item])};
        list.token[rank] = token;
        list.weight[rank] =
            token.id == kept.clipped_id ? kept.clipped_weight : weigher(token.value);
      });
}

// Gathers and sorts the kept tokens that rank at or before `last`. Returns their number, or -1 if
// the list cannot hold them.
NOINLINE int list_through(Token last) {
  Shared& sh = shared();
  if (threadIdx.x == 0) sh.gathered = 0;
  int tiles = list_tiles(last.value);
  if (tiles > kListSize && last.id == kIntMax) return -1;
  last.value = fmaxf(last.value, -kFloatMax);
  bool full = false;
  visit_listed(0, tiles, [&](const Span& span, int id) {
    if (span_max(span) < last.value) return;
    unsigned hits = 0;
#pragma unroll
    for (int j = 0; j < kSpan; ++j) hits |= ranks_within(span.z[j], id + j, last) << j;
    gather(hits, span, id, Ranking{}, full);
  });
  __syncthreads();
  int n = sh.gathered;
  sort_list(n <= kListSize ? n : 0);
  return n <= kListSize ? n : -1;
}

// A value that at least k tokens reach: about the k-th largest tile maximum, or -inf if too few
// tiles hold a token. The maxima must be those of the kept set, but for a floor.
NOINLINE float bound_rank(int k) {
  Shared& sh = shared();
  unsigned* counts = sh.list.coarse;
  constexpr int kPerLane = kCoarseBins / 32, kMerged = kBins / kCoarseBins;
  Binning binning = {sh.view.top, 0, -1};
  for (int b = threadIdx.x; b < kCoarseBins; b += kThreads) counts[b] = 0;
  __syncthreads();
  for (int t = threadIdx.x; t < sh.row.tiles; t += kThreads)
    atomicAdd(&counts[binning.by_depth(sh.tiles[t].top) / kMerged], 1u);
  __syncthreads();
  int through[kPerLane];
#pragma unroll
  for (int j = 0; j < kPerLane; ++j)
    through[j] = counts[lane() * kPerLane + j] + (j ? through[j - 1] : 0);
  int before = warp_inclusive_sum(through[kPerLane - 1]) - through[kPerLane - 1], short_bins = 0;
#pragma unroll
  for (int j = 0; j < kPerLane; ++j) short_bins += before + through[j] < k;
  int last_bin = __reduce_add_sync(kAllLanes, short_bins);
  float bound = last_bin < kCoarseBins ? INF : -INF;
  for (int t = threadIdx.x; t < sh.row.tiles; t += kThreads)
    if (binning.by_depth(sh.tiles[t].top) / kMerged <= last_bin)
      bound = fminf(bound, sh.tiles[t].top);
  return block_min(bound);
}

// The last token whose predecessors amount to less than a target, and what is left of the target
// for it. The id is -1 if no token was in reach.
struct Cut {
  Token token;
  float rest;
};

// In histograms a weight is a 64-bit integer, since integer sums do not depend on their order.
constexpr float kFixedOne = 0x1p40f;

// Fills the histogram with the count or mass of the listed tiles' tokens from `floor` up.
NOINLINE void fill_histogram(int tiles, float floor, bool by_mass, Ranking ranking,
                             Binning binning) {
  auto& histogram = shared().histogram;
  for (int b = threadIdx.x; b < kBins; b += kThreads) histogram.low[b] = histogram.high[b] = 0;
  __syncthreads();
  Weigher weigher = view_weigher();
  auto add = [&](int bin, unsigned long long amount) {
    unsigned low = amount, high = amount >> 32;
    high += atomicAdd(&histogram.low[bin], low) > ~low;
    if (high) atomicAdd(&histogram.high[bin], high);
  };
  // A thread adds up a run of tokens in one bin by itself: rows of equal logits would otherwise
  // queue at one address.
  int run_bin = 0;
  unsigned long long run = 0;
  visit_listed(0, tiles, [&](const Span& span, int id) {
    if (span_max(span) < floor) return;
    Span weights = {};
    if (by_mass) weights = kept_weights(span, id, weigher);
#pragma unroll
    for (int j = 0; j < kSpan; ++j) {
      float score = ranking.score(span.z[j]);
      if (span.z[j] < floor || !binning.covers(score)) continue;
      int bin = binning(score);
      if (!by_mass) {
        atomicAdd(&histogram.low[bin], 1u);
        continue;
      }
      if (bin != run_bin && run) add(run_bin, run), run = 0;
      run_bin = bin;
      run += __float2ull_rn(weights.z[j] * kFixedOne);
    }
  });
  if (run) add(run_bin, run);
  __syncthreads();
}

// Gathers the tokens of one bin, leaves their number per tile in place of the tiles' masses, and
// returns the binning that splits just their range of scores.
NOINLINE Binning probe_bin(int bin, float floor, Ranking ranking, Binning binning) {
  Shared& sh = shared();
  if (threadIdx.x == 0) sh.gathered = 0, sh.view.measured = false;
  float best = -INF, worst = INF;
  bool full = false;
  visit_listed(0, list_tiles(floor, true), [&](const Span& span, int id) {
    unsigned hits = 0;
#pragma unroll
    for (int j = 0; j < kSpan; ++j) {
      float score = ranking.score(span.z[j]);
      if (span.z[j] < floor || !binning.covers(score) || binning(score) != bin) continue;
      hits |= 1 << j;
      best = fmaxf(best, score), worst = fminf(worst, score);
    }
    gather(hits, span, id, ranking, full);
    int count = __reduce_add_sync(kAllLanes, __popc(hits));
    if (lane() == 0) sh.tiles[id / kTile].mass = count;
  });
  best = block_max(best) + 0.f, worst = block_min(worst) + 0.f;
  unsigned width = unsigned(order_key(best)) - unsigned(order_key(worst));
  return {best, worst, max(32 - __clz(width) - 11, 0)};
}
static_assert(kBins == 1 << 11);

// The n-th token (from 0) with exactly this score, given their number per tile from `probe_bin`.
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
  Binning binning = {ranking.best_score(), -INF, -1};
  for (int round = 0; round < 5; ++round) {
    fill_histogram(list_tiles(floor), floor, by_mass, ranking, binning);
    if (warp() == 0) {
      auto sum = [&](int b) { return sh.histogram.high[b] * 0x1p32 + sh.histogram.low[b]; };
      Found found = warp_find(kBins, sum, 0, target * unit, true);
      if (lane() == 0) sh.found = found;
    }
    Found bin = share_found();
    if (bin.index < 0) break;
    target -= bin.before / unit;
    binning = probe_bin(bin.index, floor, ranking, binning);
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
    if (!ranking.by_distance) floor = binning.worst;
  }
  return {{-INF, -1}, 0};
}

// Puts the best k <= kListSize kept tokens at the head of the list, and returns how many there are.
NOINLINE int list_best(int k) {
  float bound = bound_rank(k);
  int n = list_through({bound, kIntMax});
  if (n < 0) n = list_through(find_cut(k, false, bound).token);
  return max(min(n, k), 0);
}
