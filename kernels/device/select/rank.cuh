// Exact selection by rank: the token at which a count or a mass is reached, for any row.
// The whole block calls every function here that does not say otherwise.

#include "select/shortlist.cuh"

// Fills the histogram with the count or mass of the kept tokens from `floor` up.
NOINLINE void fill_histogram(float floor, bool by_mass, Ranking ranking, Binning binning) {
  auto& histogram = shared().histogram;
  __syncthreads();
#pragma unroll
  for (int b = 0; b < kBins; b += kThreads)
    histogram.low[b + threadIdx.x] = histogram.high[b + threadIdx.x] = 0;
  SoftmaxScale softmax = view_softmax();
  // A thread adds up spans that fall in one bin by itself: rows of equal logits would otherwise
  // queue at one address.
  unsigned run_bin = 0;
  Fixed run = 0;
  visit_queued(0, queue_tiles(floor), [&](const Span& span, int id) {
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
    Span weights = kept_weights(span, id, softmax);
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
  clear_candidates();
  if (threadIdx.x == 0) sh.view.measured = false;
  float best = -INF, worst = INF;
  bool full = false;
  visit_queued(0, queue_tiles(floor, true), [&](const Span& span, int id) {
    Span scores = ranking.scores(span, floor);
    bool hits[kSpan];
    int count = 0;
#pragma unroll
    for (int j = 0; j < kSpan; ++j) count += hits[j] = range.covers(scores.z[j]);
    if (count) {
#pragma unroll
      for (int j = 0; j < kSpan; ++j)
        if (hits[j]) best = fmaxf(best, scores.z[j]), worst = fminf(worst, scores.z[j]);
      gather(hits, span, SpanKeys(scores, id), full);
    }
    count = warp_count(count);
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
// search to one bin, until its tokens fit the candidates or all tie. One round is the rule; five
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
    if (n <= kMaxCandidates) return cut_gathered(n, target, by_mass);
    if (binning.best == binning.worst) {
      // By distance, tied tokens may differ in weight; callers then keep them all and need no id.
      double each = by_mass && !ranking.by_distance ? view_softmax()(binning.best) : 1;
      int before = fmin(ceil(target / each) - 1, double(kIntMax));
      return {find_tied(before, binning.best, ranking), float(target - before * each)};
    }
  }
  return {{-INF, -1}, 0};
}

// The k-th best kept token, or the last if there are fewer.
NOINLINE Token find_rank(int k) {
  if (k < kShortlistSize && !shared().view.shortlisted) make_shortlist(k, INF);
  Token last = cut_shortlist(k, false).token;
  return last.id >= 0 ? last : find_cut(k, false, fmaxf(bound_rank(k), shared().kept.floor)).token;
}

// `gather_leaders` after it has failed. Mostly a mask or a flat row has made whole tiles tie, and
// the first of those holds all the tokens that are still missing.
NOINLINE int gather_among_ties(int k) {
  Shared& sh = shared();
  float least = INF;
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    if (float top = sh.tiles[own_tile(i)].top; top > -INF) least = fminf(least, top);
  int n = gather_leaders(0, {block_min(least), kTile - 1}, kRoundTiles);
  return n >= k ? n : gather_leaders(0, find_rank(k), kMaxTiles);
}

// Puts the best k <= kMaxCandidates kept tokens first among the candidates, and returns how many
// there are.
INLINE int gather_best(int k) {
  int n = gather_leaders(k);
  if (n < 0) n = gather_among_ties(k);
  return max(min(n, k), 0);
}
