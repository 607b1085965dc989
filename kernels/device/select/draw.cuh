// From the scan's summaries to a token. The whole block calls every function here.
//
// A draw inverts the CDF of the kept set in id order, so it needs no sort. Say three tiles have the
// masses 2, 5 and 3, and the uniform number is 0.45. The point 4.5 lies half way through the second
// tile, so that tile alone is read again, and the token at half its mass is taken.
//
// Top-p seldom needs its cut. Where it is the last filter, p is at least `kRejectFrom` and top-k is
// off, up to `kAttempts` draws from the set before top-p come first, and the first that top-p would
// keep is taken. That is exact, since it is a draw conditioned on the nucleus.

#include "select/rank.cuh"
#include "select/raw_log_probs.cuh"
#include "select/tally.cuh"

NOINLINE RandomBits row_random(unsigned purpose, unsigned attempt = 0) {
  const Plan& plan = shared().row.plan;
  return philox(plan.seed, plan.position, purpose, attempt);
}

struct Drawn {
  Token token;  // the id is -1 if nothing is kept
  float mass;   // of the set that it was drawn from
};

// One whole warp: draws from one tile, into `Shared::drawn`, at the share `rest / mass` that lane
// `from` has. Weights are multiplied by `unit`.
INLINE void draw_in_tile(int tile, Fixed rest, Fixed mass, int from, float unit) {
  const View& view = shared().view;
  int id = span_id(tile);
  bool plain = view.direct & !view.narrowed & (id + kSpan <= shared().row.vocab);
  Packed stored = load_aligned<false>(view.logits, plain ? kIntMax : 0, id);
  double u = shuffle(double(rest) / double(mass), from);  // while that travels
  Span span = plain ? unpack(stored) : read_span(id);
  Span weights = kept_weights(span, id, view_softmax());
  Fixed through[kSpan], sum = 0;
#pragma unroll
  for (int j = 0; j < kSpan; ++j) through[j] = sum += __float2ull_rn(weights.z[j] * unit * 0x1p54f);
  Pick pick = warp_pick(sum, u);
  Token token = {span.z[0], id};
#pragma unroll
  for (int j = 1; j < kSpan; ++j)
    if (through[j - 1] <= pick.rest) token = {span.z[j], id + j};
  if (pick.mine) shared().drawn = token;
}

// Draws from the kept set: first a tile, then a token in it.
NOINLINE Drawn draw_kept(double u) {
  Shared& sh = shared();
  measure();
  // Weights are relative to the row's best token. If that is out, all the others may be tiny.
  float unit = sh.kept.first.value < INF ? __fdividef(1, fmaxf(kept_mass(), 1e-37f)) : 1;
  Fixed masses[kOwn], mass = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    mass += masses[i] = __float2ull_rn(sh.tiles[own_tile(i)].mass * unit * 0x1p42f);
  if (threadIdx.x == 0) sh.drawn = {0, -1};
  Pick tile = pick(mass, u, false, (kMaxTiles + kOwn - 1) / kOwn);
  if (unsigned owner = ballot(tile.mine)) {
    int from = __ffs(owner) - 1, place = place_of(masses, tile.rest, mass);
    draw_in_tile(shuffle(own_tile(place), from), tile.rest, mass, from, unit);
    if (tile.mine) sh.drawn_from = __fdividef(float(tile.total) * 0x1p-42f, unit);
  }
  __syncthreads();
  Drawn drawn = {sh.drawn, sh.drawn_from};
  __syncthreads();
  return drawn;
}

// `pick` over n values of `weight(i)`: one thread calls `take(i, rest)`, and a barrier follows. The
// last warp does this alone if it can.
template <class Weight, class Take>
INLINE void pick_candidate(int n, Weight weight, double fraction, bool below, Take take) {
  auto term = [&](int i) -> Fixed { return __float2ull_rn(i < n ? weight(i) * 0x1p53f : 0); };
  if (n > 64) {
    Pick one = pick(term(threadIdx.x), fraction, below, n);
    if (one.mine) take(threadIdx.x, one.rest);
  } else if (warp() == kWarps - 1) {
    Fixed first = term(2 * lane());
    Pick pair = warp_pick(first + term(2 * lane() + 1), fraction, below);
    bool second = pair.rest >= first;
    if (pair.mine) take(2 * lane() + second, pair.rest - (second ? first : 0));
  }
  __syncthreads();
}

constexpr int kSortedQuickly = kThreads / 4;  // `rank_all_pairs` takes one round for these

// Orders the first n candidates by id, for `draw_candidate`. A barrier must follow.
INLINE void order_candidates(int n) {
  auto& candidates = shared().candidates;
  if (threadIdx.x == 0) shared().drawn = {0, -1};
  rank_all_pairs(
      candidates.token, n,
      [&](int count, Token other, int index, Token token) {
        return count + (unsigned((other.id - token.id) & (index - n)) >> 31);
      },
      [&](int index, Token, int place) { candidates.by_id[place] = index; });
}

// Draws from the first `kept` of the n ordered tokens, of which the first has weight 1. If
// `last_weight` is above 0, the last has that weight. It ends with a barrier.
INLINE Token draw_candidate(int kept, int n, float last_weight, double u) {
  Shared& sh = shared();
  auto& candidates = sh.candidates;
  if (kept == 1) return __syncthreads(), candidates.token[0];
  auto weight = [&](int i) {
    int rank = candidates.by_id[i];
    float whole = candidates.weight[rank];
    return rank >= kept ? 0 : rank == kept - 1 && last_weight > 0 ? last_weight : whole;
  };
  pick_candidate(n, weight, u, false,
                 [&](int i, Fixed) { sh.drawn = candidates.token[candidates.by_id[i]]; });
  return sh.drawn;
}

// Draws from the kept set, at once if that is a short and whole shortlist.
NOINLINE Token draw_last(double u) {
  Shared& sh = shared();
  if (!shortlist_is_whole() || sh.shortlist.size > kSortedQuickly) return draw_kept(u).token;
  auto& candidates = sh.candidates;
  int n = sh.shortlist.size;
  __syncthreads();
  if (int i = threadIdx.x; i < n) {
    Token token = shortlisted(i, sh.kept);
    bool clipped = (token.id == sh.kept.clipped_id) & (token.value > -INF);
    candidates.token[i] = token;
    candidates.weight[i] = clipped ? sh.kept.clipped_weight : view_softmax()(token.value);
  }
  __syncthreads();
  order_candidates(n);
  __syncthreads();
  return draw_candidate(n, n, 0, u);
}

// Any thread: the weight of a span's tokens that rank before `token`.
INLINE float weight_before(const Span& span, int id, Token token, const SoftmaxScale& softmax) {
  Span weights = weigh(span, softmax);
  float part = 0;
#pragma unroll
  for (int j = 0; j < kSpan; ++j)
    if (ranks_within(span.z[j], id + j + 1, token)) part += weights.z[j];
  return part;
}

// One whole warp: adds to `sum` the `weight_before` of its share of some queued tiles of a direct
// view, but for the two spans that need care: that of `token`, and one cut short by the end of the
// vocabulary.
NOINLINE float add_before_quickly(float sum, int begin, int end, Token token) {
  SoftmaxScale softmax = view_softmax();
  int own_span = token.id / kSpan * kSpan, cut_span = shared().row.vocab / kSpan * kSpan;
  float above = nextafterf(token.value, INF);
#pragma unroll 1
  for (int i = begin + warp(); i < end; i += kAhead * kWarps) {
    int ids[kAhead];
    queued_ids(i, end, ids);
    Batch batch = load_stored(ids);
    sync_warp();  // or the compiler saves registers by loading one span at a time
#pragma unroll
    for (int u = 0; u < kAhead; ++u) {
      Span span = unpack(batch.of[u]), weights = weigh(span, softmax);
      float least = ids[u] < own_span ? token.value : above, part = 0;
#pragma unroll
      for (int j = 0; j < kSpan; ++j)
        if (span.z[j] >= least) part += weights.z[j];
      if ((i + u * kWarps < end) & (ids[u] != own_span) & (ids[u] != cut_span)) sum += part;
    }
  }
  return sum;
}

// Whether the kept tokens that rank before `token` weigh less than `limit`, where `mass` is that of
// the tiles that reach its value. Tiles are read only until that is settled.
NOINLINE bool weigh_less_before(Token token, float limit, float mass) {
  Shared& sh = shared();
  SoftmaxScale softmax = view_softmax();
  // In a tile that has a token before this one, all the others weigh no more than it does.
  float weight = softmax(token.value), least = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    Summary tile = sh.tiles[own_tile(i)];
    if (tile.top > token.value) least += fmaxf(softmax(tile.top), tile.mass - kTile * weight);
  }
  if (block_sum(least) >= limit) return false;
  constexpr int kRound = 128;
  int tiles = queue_tiles(token.value);
  float before = 0, read = 0;
  // Both ways add in one order: whether a view is direct depends on the row's place in its batch.
  bool many = tiles > kWarps;
  bool quick = sh.view.direct && many;  // a floor is below the token, and changes nothing
  int own_span = token.id / kSpan * kSpan, cut_span = sh.row.vocab / kSpan * kSpan;
  if (many && threadIdx.x >= kThreads - 2) {
    int id = threadIdx.x % 2 ? own_span : cut_span;
    if (id < sh.row.vocab && (threadIdx.x % 2 || cut_span != own_span))
      before = weight_before(read_span(id), id, token, softmax);
  }
#pragma unroll 1
  for (int begin = 0;; begin += kRound) {
    int end = min(begin + kRound, tiles);
    if (quick) {
      before = add_before_quickly(before, begin, end, token);
    } else {
      visit_queued(begin, end, [&](const Span& span, int id) {
        if (!many | ((id != own_span) & (id != cut_span)))
          before += weight_before(span, id, token, softmax);
      });
    }
    if (begin + threadIdx.x < end) read += sh.tiles[sh.tile_queue[begin + threadIdx.x]].mass;
    float at_least = block_sum(before);
    if (at_least >= limit || end == tiles) return at_least < limit;
    if (at_least + (mass - block_sum(read)) < limit) return true;
  }
}

// Top-p keeps a token while the mass before it is below this share. The slack decides in favour of
// the rule where that mass equals p but for the rounding of p.
INLINE double top_p_share() { return shared().row.plan.top_p * (1 - 0x1p-23); }

// The rejection attempts of top-p, given the first one's bits. The id is -1 if all fail. A given
// token is the only attempt, so that it stays in the nucleus wherever a draw could have taken it.
NOINLINE Token attempt_top_p(RandomBits bits) {
  const Plan& plan = shared().row.plan;
#pragma unroll 1
  for (int attempt = 1;; bits = row_random(kTopPAttempt, attempt++)) {
    Drawn drawn = draw_kept(uniform(bits.first));
    if (plan.given >= 0) {
      drawn.token.value = value_in_view(plan.given);
      drawn.token.id = drawn.token.value > -INF ? plan.given : -1;
      attempt = kAttempts, bits.second = 0;
    }
    Token token = drawn.token;
    if (token.id < 0) break;
    float weight = view_softmax()(token.value), limit = top_p_share() * drawn.mass;
    if (plan.clipped) limit -= uniform(bits.second) * weight;
    if (drawn.mass - weight < limit) return token;
    // All that ranks before the token lies in tiles that reach its value: often bound enough.
    float mass = mass_of_tiles(token.value);
    if (mass - weight < limit || weigh_less_before(token, limit, mass)) return token;
    if (attempt == kAttempts) break;
  }
  return {0, -1};
}

// What the last token of top-p keeps of its weight, or 0 for all of it. It keeps all where it
// lacks little more than the slack of `top_p_share`, or a late min-p of 1 would remove a tie.
INLINE float clipped_weight(float rest, float weight, bool is_best) {
  bool lacks = rest < weight * (1 - 0x1p-14f);
  return shared().row.plan.clipped && !is_best && lacks ? fmaxf(rest, 1e-37f) : 0;
}

// A floor below which the kept tokens together weigh less than `mass`.
INLINE float floor_for_mass(float mass) {
  return view_softmax().value_at(0.5f * mass / shared().row.vocab);
}

INLINE float mass_of_maxima() {
  SoftmaxScale softmax = view_softmax();
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    if (Summary tile = shared().tiles[own_tile(i)]; tile.mass > 0) sum += softmax(tile.top);
  return block_sum(sum);
}

// A floor above which the kept tokens weigh at least `mass`, if the tiles' maxima alone do.
INLINE float floor_from_maxima(float mass) {
  float least = INF;
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    if (Summary tile = shared().tiles[own_tile(i)]; tile.mass > 0) least = fminf(least, tile.top);
  return mass_of_maxima() > 1.001f * mass ? block_min(least) : -INF;
}

// The last of the first n candidates that top-p keeps, as its place and what is left for it.
INLINE Found cut_candidates(int n) {
  Shared& sh = shared();
  if (n == 0) return {-1};
  auto weight = [&](int i) { return sh.candidates.weight[i]; };
  pick_candidate(n, weight, top_p_share(), true, [&](int i, Fixed rest) {
    sh.found = {i, 0, weight(i), float(rest + 1) * 0x1p-53f};
  });
  return sh.found;
}

// Narrows the kept set to the nucleus. `drawn`, unless its id is -1, has been accepted already, and
// stays in whatever the rounding.
NOINLINE void keep_top_p(Token drawn) {
  Shared& sh = shared();
  double mass = weigh_kept(), target = top_p_share() * mass;
  Cut cut = {{0, -1}};
  // Most nuclei are a few tokens. The tiles' maxima then hold most of their mass.
  if (!sh.view.shortlisted && mass_of_maxima() >= 0.7f * float(target)) {
    int n = max(gather_leaders(48), 0);
    Found found = find_by_weight(n, target);
    if (found.total >= target) {
      cut = {sh.candidates.token[found.index], float(target - found.before)};
      shortlist_candidates(n);
    }
  }
  if (cut.token.id < 0) {
    if (kShortlistSize && !sh.view.shortlisted) make_shortlist(0, mass - target);
    cut = cut_shortlist(target, true);
  }
  if (cut.token.id < 0) {
    measure();
    cut = find_cut(target, true, fmaxf(floor_for_mass(mass - target), floor_from_maxima(target)));
  }
  if (cut.token.id < 0) return;
  if (drawn.id >= 0 && !ranks_within(drawn.value, drawn.id, cut.token)) return keep_through(drawn);
  keep_through(cut.token, clipped_weight(cut.rest, view_softmax()(cut.token.value), target <= 1));
}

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

// Narrows the kept set to the best k tokens, for any k. Unless a late filter may bring them back
// into play, those that could never be drawn need no ranks: a mask may have made them all tie.
INLINE void keep_top_k(bool late) {
  const Plan& plan = shared().row.plan;
  double mass = plan.joint ? kept_mass() : 0;
  float& floor = shared().kept.floor;
  if (!late) publish(floor, fmaxf(floor, view_softmax().least_drawable()));
  Token last = find_rank(plan.top_k);
  if (last.id >= 0) keep_through(last);
  if (plan.joint) share_top_p(mass, weigh_kept());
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
  Token token = attempt_top_p(shared().first_bits);
  if (token.id < 0 || shared().row.plan.needs_final) keep_top_p(token);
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
  } else {
    if (plan.top_k) keep_top_k(late);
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
    if (plan.top_p < 1) keep_top_p({0, -1});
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
