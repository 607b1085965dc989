// Sums over the kept set that do not depend on how it came about. The whole block calls every
// function here that does not say otherwise.
//
// A trainer must find the very log-prob that a rollout has reported, whether it is given the same
// filters or only a list of the kept ids. So the mass behind a "sampled" log-prob is a function of
// the set alone. Up to `kFewTokens` tokens, it is a sum in fixed point, whose order cannot matter.
// Beyond that, it is the sum of the scan, tile by tile, in which a token that is out adds 0.

#include "select/measure.cuh"

constexpr int kFewTokens = 6144;
static_assert(kShortlistSize <= kFewTokens);

// Any thread: rounds a term below 2, so that the sum of a few is exact in a double.
INLINE double fixed_term(float x) { return rintf(x * 0x1p40f) * 0x1p-40f; }

// The sum of the `fixed_term`s of a whole shortlist's weights. Integers add up quicker.
NOINLINE double weigh_shortlist() {
  Fixed own = 0;
  visit_shortlist([&](Token, float weight) { own += __float2ull_rn(weight * 0x1p40f); });
  auto total = [](Fixed x) {  // of up to 2^54 over a warp
    return (Fixed(warp_count(unsigned(x >> 26))) << 26) + warp_count(unsigned(x) % (1 << 26));
  };
  return total(across_warps(total(own), Fixed(0))) * 0x1p-40;
}

NOINLINE double block_total(double x) { return block_sum(x); }

// One thread's share of some tokens.
struct Tally {
  double mass;
  int count;
  float best;
  Token last;  // the one that ranks after the others
};

// Tallies the kept tokens from `floor` up, one by one, and lists them in any order unless `ids` is
// null. The block must pass a barrier before it does anything else.
NOINLINE Tally tally_kept(float floor, long long* ids = nullptr) {
  Shared& sh = shared();
  SoftmaxScale softmax = view_softmax();
  Tally tally = {0, 0, -INF, {INF, -1}};
  if (ids) publish(sh.gathered, 0);
  auto add = [&](Token token, float weight) {
    if (!(token.value >= floor)) return;
    tally.mass += fixed_term(weight);
    tally.best = fmaxf(tally.best, token.value), ++tally.count;
    if (!ranks_within(token.value, token.id, tally.last)) tally.last = token;
    if (ids) global(ids)[reserve(sh.gathered, 1)] = token.id;
  };
  if (shortlist_is_whole()) return visit_shortlist(add), tally;
  visit_queued(0, queue_tiles(floor), [&](const Span& span, int id) {
    unsigned hits = 0;
#pragma unroll
    for (int j = 0; j < kSpan; ++j) hits |= (span.z[j] >= floor) << j;
#pragma unroll 1
    for (; hits; hits &= hits - 1) {
      Token token = {element(span, __ffs(hits) - 1), id + __ffs(hits) - 1};
      add(token, token.id == sh.kept.clipped_id ? sh.kept.clipped_weight : softmax(token.value));
    }
  });
  return tally;
}

INLINE Tally tally_drawable(long long* ids = nullptr) {
  return tally_kept(view_softmax().least_drawable(), ids);
}

// `kept_mass`, for callers that need no tile's mass afterwards.
INLINE double weigh_kept() {
  return shared().view.measured || !shortlist_is_whole() ? kept_mass() : weigh_shortlist();
}

// The value of the best kept token.
INLINE float best_kept() {
  return shared().kept.first.value < INF ? block_max(tally_kept(-kFloatMax).best)
                                         : shared().view.top;
}

// Makes weights relative to this value, which is that of the best kept token.
NOINLINE void rebase(float top) {
  float weight = view_softmax()(top);
  narrow([&](Kept& kept) {
    kept.clipped_weight = __fdividef(kept.clipped_weight, weight);
    shared().view.top = top;
  });
}

// The number of kept tokens that could be drawn.
NOINLINE int count_drawable() {
  const View& view = shared().view;
  if (shortlist_is_whole()) return block_sum(tally_drawable().count);
  if (!view.measured || view.size < 0) measure_tiles(true);
  return view.size;
}

// Whether the lowest ids alone, which the scan has just read, show that more than a few are kept.
INLINE bool surely_many() {
  float least = view_softmax().least_drawable();
  int count = 0;
  if (shared().row.vocab <= kFewTokens || shared().view.narrowed) return false;
  constexpr int kRound = kThreads * kSpan;
  prefetch(shared().view.logits + min(kRound + int(threadIdx.x) * kSpan, shared().row.vocab - 1));
#pragma unroll 1
  for (int id = threadIdx.x * kSpan; id < min(2 * kRound, shared().row.vocab); id += kRound) {
    Span span = read_span(id);
#pragma unroll
    for (int j = 0; j < kSpan; ++j) count += span.z[j] >= least;
  }
  return block_sum(count) > kFewTokens;
}

// The mass behind "sampled" log-probs. It may rebase the view.
NOINLINE float sampled_mass() {
  if (float best = best_kept(); best < shared().view.top) rebase(best);
  if (shortlist_is_whole()) return weigh_shortlist();
  if (surely_many() || count_drawable() > kFewTokens) return kept_mass();
  return block_total(tally_drawable().mass);
}
