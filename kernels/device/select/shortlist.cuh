// The selection for a wide k or a wide nucleus: one pass gathers a few thousand tokens into shared
// memory, and every cut and sum after that works on those.
//
// Which tokens is a guess. Each thread reads one span, at even distances over the row, and a
// histogram of that sample gives a floor that should leave enough. Say k = 1000 of 151,936. Each of
// the 4,096 sampled logits stands for 37, so the floor is near the 51st best, for 1,900 tokens with
// a margin. A cut is then found among those, and it is exact if it lies above the floor. If it does
// not, or if the tokens do not fit, the guess has missed, and rank.cuh takes over.
//
// The whole block calls every function here that does not say otherwise.

#include "select/candidates.cuh"

static_assert(!kShortlistSize || kTableWidth / kSpan <= 1 << 16);

constexpr float kFixedOne = 0x1p40f;  // the best token's weight in a histogram

// Any thread: adds to a bin. Shared memory has no quick 64-bit atomics.
INLINE void add_to_bin(unsigned bin, Fixed amount) {
  auto& histogram = shared().histogram;
  unsigned low = amount, high = amount >> 32;
  high += atomicAdd(&histogram.low[bin], low) > ~low;
  if (high) atomicAdd(&histogram.high[bin], high);
}

// The last of the first n candidates whose predecessors weigh less than `target`.
NOINLINE Found find_by_weight(int n, double target) {
  Shared& sh = shared();
  Fixed term =
      threadIdx.x < n ? max(__float2ull_rn(sh.candidates.weight[threadIdx.x] * 0x1p53f), 1ull) : 0;
  if (threadIdx.x == 0) sh.found = {-1};
  with_prefix(term, n, [&](Prefix sums) {
    Fixed point = min(Fixed(fmax(ceil(target * 0x1p53) - 1, 0.0)), sums.total - 1);
    if (point - sums.before < term)
      sh.found = {int(threadIdx.x), sums.before * 0x1p-53, 0, target, sums.total * 0x1p-53};
    return 0;
  });
  return share_found();
}

// The cut among n gathered candidates, where `target` counts from the first of them.
INLINE Cut cut_gathered(int n, double target, bool by_mass) {
  Shared& sh = shared();
  sort_candidates(n);
  if (n == 0) return {{-INF, -1}, 0};
  Found found = {int(fmin(target, double(n))) - 1, target - 1};
  if (by_mass) found = find_by_weight(n, target);
  Cut cut = {sh.candidates.token[max(found.index, 0)], float(target - found.before)};
  __syncthreads();
  return cut;
}

// A floor that should leave at least `count` kept tokens, and much less than `spare` of their mass
// below it. A NaN if those tokens would not fit.
INLINE float guess_floor(int count, float spare) {
  Shared& sh = shared();
  constexpr int kMerged = kBins / kThreads, kLast = kThreads - 1;
  constexpr float kAim = kShortlistSize * 4 / 5;
  int vocab = sh.row.vocab;
  if (vocab <= kShortlistSize) return -INF;
  Span span = read_span(threadIdx.x * (vocab / kSpan) / kThreads * kSpan);
  unsigned* counts = sh.histogram.low;
  counts[threadIdx.x] = 0;
  __syncthreads();
  Binning binning = {sh.view.top, 0, -1};
  float least = fmaxf(sh.kept.floor, -kFloatMax);
  int deepest = 0;  // most of a row may lie in the last bin, and would queue at its address
#pragma unroll
  for (int j = 0; j < kSpan; ++j) {
    int bin = span.z[j] >= least ? binning.by_depth(span.z[j]) / kMerged : kThreads;
    deepest += bin == kLast;
    if (bin < kLast) atomicAdd(&counts[bin], 1u);
  }
  if ((deepest = warp_count(deepest)) && lane() == 0) atomicAdd(&counts[kLast], deepest);
  __syncthreads();

  // One sum for two: the counts in its top 16 bits, and their weights below.
  unsigned own = counts[threadIdx.x];
  float weight = view_softmax()(binning.floor_before(threadIdx.x * kMerged));
  Prefix sums = block_prefix(Fixed(own) << 48 | __float2ull_rn(own * fminf(weight, 1) * 0x1p34f));
  float each = vocab * (1.f / (kThreads * kSpan)), above = int(sums.before >> 48) * each;
  float from_here = float((sums.total - sums.before) << 16) * 0x1p-50f * each;
  bool fits = above + own * each <= kAim;
  bool wanted = (above < 1.5f * count + 400) | (from_here > 0.4f * spare);
  bool needed = (above < count) | (from_here > spare);
  int bins = block_sum((fits & wanted) | (!fits & needed) << 16);
  return bins >> 16 ? NOT_A_NUMBER : binning.floor_before(bins * kMerged);
}

// One whole warp: `reserve` where most lanes want places, and would queue at the counter.
INLINE int reserve_together(int& counter, int count) {
  int through = warp_inclusive_sum(count), first = 0;
  if (lane() == 31) first = reserve(counter, through);
  return shuffle(first, 31) + through - count;
}

// Tries to give the view a shortlist, by `guess_floor`.
NOINLINE void make_shortlist(int count, float spare) {
  Shared& sh = shared();
  __syncthreads();
  float floor = guess_floor(count, spare);
  if (floor != floor) return;
  floor = fmaxf(fmaxf(floor, sh.kept.floor), -kFloatMax);
  if (threadIdx.x == 0) sh.shortlist.size = sh.queued_spans = 0;
  int tiles = queue_tiles(floor);
  constexpr int kPerLine = 128 / sizeof(Logit), kLines = kTile / kPerLine;
#pragma unroll 1
  for (int i = kRoundTiles * kLines + threadIdx.x; i < tiles * kLines; i += kThreads) {
    int id = sh.tile_queue[i / kLines] * kTile + i % kLines * kPerLine;
    if (id < readable_end(sh.row.vocab, id)) prefetch(sh.view.logits + id);
  }
#pragma unroll 1
  for (int first = warp() * kAhead; first < tiles; first += kRoundTiles) {
    int i = first + lane() / kGroup;
    BatchIds ids = spans_of(sh.tile_queue[min(i, tiles - 1)]);
    unsigned hits = spans_reaching(floor, ids) & -(i < tiles);
    int place = reserve_together(sh.queued_spans, __popc(hits));
    if (place + __popc(hits) > kShortlistSize) hits = 0;
#pragma unroll
    for (int u = 0; u < kAhead; ++u) {
      if (hits >> u & 1) sh.shortlisted_spans[place] = unsigned(ids.of[u]) / kSpan;
      place += hits >> u & 1;
    }
  }
  __syncthreads();
  int spans = sh.queued_spans, fitting = spans <= kShortlistSize ? spans : 0;
#pragma unroll 1
  for (int i = threadIdx.x; i - lane() < fitting; i += kThreads) {
    int id = sh.shortlisted_spans[min(i, fitting - 1)] * kSpan, hits = 0;
    Span span = read_span(id);
    float least = i < fitting ? floor : NOT_A_NUMBER;
#pragma unroll
    for (int j = 0; j < kSpan; ++j) hits += span.z[j] >= least;
    int place = reserve_together(sh.shortlist.size, hits);
    if (place + hits > kShortlistSize) least = NOT_A_NUMBER;
#pragma unroll
    for (int j = 0; j < kSpan; ++j)
      if (span.z[j] >= least) sh.shortlist.of[place++] = {span.z[j], id + j};
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    sh.view.shortlisted = max(spans, sh.shortlist.size) <= kShortlistSize;
    sh.shortlist.floor = floor;
  }
  __syncthreads();
}

// Makes a shortlist of the first n candidates, which are the best kept tokens. The caller must then
// narrow the view to some of them, which also publishes the list.
INLINE void shortlist_candidates(int n) {
  Shared& sh = shared();
  if (!kShortlistSize) return;
  if (threadIdx.x < n) sh.shortlist.of[threadIdx.x] = sh.candidates.token[threadIdx.x];
  if (threadIdx.x == n - 1) {
    sh.shortlist.size = n, sh.shortlist.floor = sh.candidates.token[n - 1].value;
    sh.view.shortlisted = true;
  }
}

// Where the count or the mass of the kept tokens reaches `target`. The id is -1 if the view has no
// shortlist, if the cut lies below its floor, or if too many tokens tie there. By distance, the
// caller must check that no token below the floor would have come before the cut.
NOINLINE Cut cut_shortlist(double target, bool by_mass, Ranking ranking = {}) {
  Shared& sh = shared();
  constexpr int kEach = kBins / kThreads;
  if (!kShortlistSize || !sh.view.shortlisted) return {{-INF, -1}, 0};
  auto& histogram = sh.histogram;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    histogram.low[threadIdx.x * kEach + i] = histogram.high[threadIdx.x * kEach + i] = 0;
  __syncthreads();
  Binning binning = {ranking.best_score(), 0, -1};
  visit_shortlist([&](Token token, float weight) {
    unsigned bin = binning.by_depth(ranking.score(token.value));
    if (!by_mass) return void(atomicAdd(&histogram.low[bin], 1u));
    add_to_bin(bin, __float2ull_rn(weight * kFixedOne));
  });
  __syncthreads();

  Fixed terms[kEach], sum = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    int bin = threadIdx.x * kEach + i;
    sum += terms[i] = Fixed(histogram.high[bin]) << 32 | histogram.low[bin];
  }
  Prefix sums = block_prefix(sum);
  double unit = by_mass ? kFixedOne : 1;
  Fixed point = fmax(ceil(target * unit) - 1, 0.0);
  if (!sums.total || (point >= sums.total && !shortlist_is_whole())) {
    __syncthreads();
    return {{-INF, -1}, 0};
  }
  point = min(point, sums.total - 1);
  if (Fixed rest = point - sums.before; rest < sum) {
    sh.found.index = threadIdx.x * kEach + place_of(terms, rest, sum);
    sh.found.before = double(point - rest) * (by_mass ? 1 / kFixedOne : 1);
  }
  clear_candidates();
  __syncthreads();

  int bin = sh.found.index;
  target -= sh.found.before;
  visit_shortlist([&](Token token, float) {
    float score = ranking.score(token.value);
    if (binning.by_depth(score) != bin) return;
    int place = reserve(sh.gathered, 1);
    if (place >= kMaxCandidates) return;
    sh.candidates.key[place] = key_of(score, token.id);
    sh.candidates.value[place] = token.value;
  });
  __syncthreads();
  return cut_gathered(sh.gathered <= kMaxCandidates ? sh.gathered : 0, target, by_mass);
}
