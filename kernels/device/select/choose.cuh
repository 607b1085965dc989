// From the scan's summaries to a token: the filters in their order, each by its quickest way, and
// the draw. The whole block calls every function here that does not say otherwise.

#include "select/nucleus.cuh"
#include "select/raw_log_probs.cuh"

struct Choice {
  Token token;  // the id is -1 if the row has failed
  // Not a bool: a spilled half-word misses the L1 cache when it is read back.
  int certain;  // no other token could have been chosen, and the view may not be narrowed
};

// Defined in hooks.cuh, after the filters.
INLINE void filter_early();
INLINE void filter_late();

// The lowest id among the view's maxima.
NOINLINE Token best_token() {
  Token best = gather_best(1) ? shared().candidates.token[0] : Token{0, -1};
  __syncthreads();
  return best;
}

// Whether a row with this plan and no late filter starts its draw with rejection attempts.
INLINE bool rejects(const Plan& plan) {
  return !plan.top_k & (plan.top_p < 1) & (plan.top_p >= kRejectFrom);
}

INLINE bool tries_rejection(const Row& row) {
  return rejects(row.plan) & !(row.active & kLateLayers);
}

// Turns a joint top-p into the share that it is of what top-k has left: `left` out of `mass`.
INLINE void share_top_p(double mass, double left) {
  Plan& plan = shared().row.plan;
  publish(plan.top_p, float(fmin(plan.top_p * mass / left, 1.0)));
}

// `gather_best` for a joint top-p. The mass comes first, since measuring it ends any candidates.
NOINLINE int gather_jointly() {
  double mass = kept_mass();
  int n = gather_best(shared().row.plan.top_k);
  share_top_p(mass, block_sum(threadIdx.x < n ? shared().candidates.weight[threadIdx.x] : 0.f));
  return n;
}

// Narrows the kept set to the best k tokens from `floor` up, for any k.
NOINLINE void keep_top_k(float floor) {
  const Plan& plan = shared().row.plan;
  double mass = plan.joint ? kept_mass() : 0;
  publish(shared().kept.floor, floor);
  Token last = find_rank(plan.top_k);
  if (last.id >= 0) keep_through(last);
  if (plan.joint) share_top_p(mass, weigh_kept());
}

// The draw after a wide top-k as the last filter. Tokens that could never be drawn need no ranks
// for that, and a mask may have made them all tie. They join the set later, if a report may show
// them.
NOINLINE Token choose_among_many() {
  Shared& sh = shared();
  const Plan& plan = sh.row.plan;
  float floor = sh.kept.floor, least = view_softmax().least_drawable();
  keep_top_k(fmaxf(floor, least));
  if (plan.top_p < 1) keep_top_p();
  Token token = draw_last(uniform(sh.first_bits.first));
  bool shown = (plan.logprobs > 0) | (plan.given >= 0) | (sh.row.active & kReportLayers);
  if (shown & (plan.logprobs_mode == kSampled) & (floor < least) & !(plan.top_p < 1) &&
      count_drawable() < plan.top_k) {
    narrow([&](Kept& kept) { kept.last = {-INF, kIntMax}, sh.view.shortlisted = false; });
    keep_top_k(floor);
  }
  return token;
}

// Narrows the kept set to the first n candidates.
NOINLINE void keep_candidates(int n, float last_weight) {
  shortlist_candidates(n);
  keep_through(shared().candidates.token[n - 1], last_weight);
}

// Applies top-p to the best k <= `kMaxCandidates` tokens. If `draws`, it returns a draw from those
// that are left, and otherwise the last of them. Given `raw` summaries, it searches those
// meanwhile.
NOINLINE Token choose_candidate(int draws, const Summary* raw = nullptr) {
  Shared& sh = shared();
  const Plan& plan = sh.row.plan;
  int n = plan.joint ? gather_jointly() : gather_best(plan.top_k), kept = n;
  if (raw) queue_raw_tiles(raw, n);
  if (draws) order_candidates(n);
  float last_weight = 0;
  if (plan.top_p < 1) {
    Found last = cut_candidates(n);
    kept = last.index + 1;
    last_weight = clipped_weight(last.target, last.term, kept == 1);
  } else {
    __syncthreads();
  }
  if (unsigned(kept - 1) >= kMaxCandidates) return {0, -1};
  if (!draws || plan.needs_final) keep_candidates(kept, last_weight);
  if (!draws) return sh.kept.last;
  if (raw) gather_raw(raw);
  return draw_candidate(kept, n, last_weight, uniform(sh.first_bits.first));
}

// Top-p for a row that `tries_rejection`.
NOINLINE Token choose_by_rejection() {
  const Plan& plan = shared().row.plan;
  if (plan.needs_final) find_nucleus();
  Token token = attempt_top_p(shared().first_bits);
  if (token.id < 0 && !plan.needs_final) find_nucleus();
  if (token.id < 0 || plan.needs_final) keep_nucleus(token);
  return token.id >= 0 ? token : draw_kept(uniform(row_random(kDraw).first)).token;
}

// Beyond this k, the tiles' maxima mostly bound too many candidates, and a shortlist is quicker.
INLINE bool fits_candidates(int top_k) {
  return unsigned(top_k - 1) < (kShortlistSize ? kSortedQuickly : kMaxCandidates);
}

// `choose`, once the view is open, for a row that has filters.
NOINLINE Token choose_filtered() {
  Shared& sh = shared();
  const Plan& plan = sh.row.plan;
  LayerBits active = sh.row.active;
  if (active & kEarlyLayers) filter_early();
  bool late = active & kLateLayers;
  if (fits_candidates(plan.top_k)) {
    Token token = choose_candidate(!late);
    if (!late || token.id < 0) return token;
  } else if (tries_rejection(sh.row)) {
    return choose_by_rejection();
  } else if (plan.top_k && !late) {
    return choose_among_many();
  } else {
    if (plan.top_k) keep_top_k(sh.kept.floor);
    // A floor mostly leaves a few tokens.
    if (!plan.top_k && sh.kept.floor > -INF && (late || !(plan.top_p < 1))) {
      int n = gather_leaders(0, {-INF, kIntMax}, kRoundTiles);
      if (n > 0 && (late || plan.needs_final)) keep_candidates(n, 0);
      if (n > 0 && !late) {
        order_candidates(n);
        __syncthreads();
        return draw_candidate(n, n, 0, uniform(sh.first_bits.first));
      }
    }
    if (plan.top_p < 1) keep_top_p();
  }
  if (late) filter_late();
  return draw_last(uniform(sh.first_bits.first));
}

// Any thread, between its scan and `choose`: the last warp has the least to scan, so it makes the
// first random numbers.
INLINE void prepare_draw() {
  const Row& row = shared().row;
  if (threadIdx.x == kThreads - 1 && row.plan.top_k != 1)
    shared().first_bits = row_random(tries_rejection(row) ? kTopPAttempt : kDraw);
}

// Applies the row's filters and draws. If `plan.needs_final` is set and the choice is not certain,
// the view ends up narrowed to the distribution of the draw.
INLINE Choice choose(const Workspace* workspace) {
  Shared& sh = shared();
  const Row& row = sh.row;
  Plan plan = row.plan;
  LayerBits active = row.active;
  bool raw = plan.scores_reference;
  if (raw && own_tile(0) < row.tiles) prefetch(workspace->reference + own_tile(0));
  if (plan.detail == kBestId) {
    Token best = OwnTiles(workspace->sampled).best(kBestId, sh.bests);
    return best.value > -INF ? Choice{best, true} : Choice{{0, -1}, false};
  }
  Detail detail = plan.detail == kMass ? kMass : kNothing;
  float top =
      open_view(row.logits, active & kEditingLayers, plan.scale, detail, workspace->sampled).value;
  if (!(top > -INF)) return {{0, -1}, false};
  if ((plan.top_k == 1) | (top == INF)) return {best_token(), true};
  if (!(active & (kEarlyLayers | kLateLayers))) {
    if (fits_candidates(plan.top_k))
      return {choose_candidate(true, raw & !plan.needs_final ? workspace->reference : nullptr),
              false};
    if (rejects(plan)) return {choose_by_rejection(), false};
    if (!plan.top_k & !(plan.top_p < 1))
      return {draw_kept(uniform(sh.first_bits.first)).token, false};
  }
  return {choose_filtered(), false};
}
