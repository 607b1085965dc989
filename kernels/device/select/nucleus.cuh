// Top-p. The whole block calls every function here that does not say otherwise.
//
// It seldom needs its cut. Where it is the last filter, p is at least `kRejectFrom` and top-k is
// off, up to `kAttempts` draws from the set before top-p come first, and the first that top-p would
// keep is taken. That is exact, since it is a draw conditioned on the nucleus.

#include "select/draw.cuh"
#include "select/rank.cuh"
#include "select/tally.cuh"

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

// The rest of `weigh_less_before`, for many queued tiles of an edited view. Only the spans that
// reach the token are edited. Those queue in any order, so their sum is in fixed point.
NOINLINE bool edited_weigh_less(Token token, float limit, float mass, int tiles) {
  Shared& sh = shared();
  double before = 0;
#pragma unroll 1
  for (int begin = 0;; begin += kRoundTiles) {
    int end = min(begin + kRoundTiles, tiles);
    publish(sh.queued_spans, 0);
    if (int i = begin + threadIdx.x / kGroup; i < end)
      queue_spans(sh.tile_queue[i], token.value, 0);
    __syncthreads();
    double part = 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < sh.queued_spans; i += kThreads) {
      int id = sh.gathering.spans[i];
      part += fixed_term(weight_before(read_span(id), id, token, view_softmax()) / kSpan);
    }
    before += block_total(part) * kSpan;
    if (before >= limit || end == tiles) return before < limit;
    int i = begin + threadIdx.x;
    mass -= block_sum(i < end ? sh.tiles[sh.tile_queue[i]].mass : 0);
    if (before + mass < limit) return true;
  }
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
  bool many = tiles > kWarps;
  if (many && sh.view.edits & ~kMaskLayers) return edited_weigh_less(token, limit, mass, tiles);
  // The other two ways add in one order. Whether a view is direct depends on the row's place in its
  // batch, and on whether a neighbour has brought a bitmask.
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

// Any thread, after `find_nucleus`: above 0 if the tokens before this one surely weigh less than
// `limit`, and below 0 if they surely do not. Near the cut, the sums that a row without reports
// makes must decide, or asking for a report could change a token.
INLINE int side_of_cut(Token token, float limit) {
  Nucleus nucleus = shared().nucleus;
  Token last = nucleus.cut.token;
  if ((last.id < 0) | (last.id == token.id)) return 0;
  SoftmaxScale softmax = view_softmax();
  double before_last = top_p_share() * nucleus.mass - nucleus.cut.rest;
  float room = limit - before_last, margin = nucleus.mass * 0x1p-19;
  if (ranks_within(token.value, token.id, last)) return room + softmax(token.value) > margin;
  return -(softmax(last.value) - room > margin);
}

// The rejection attempts of top-p, given the first one's bits. The id is -1 if all fail. A given
// token is the only attempt, so that it stays in the nucleus wherever a draw could have taken it.
// If `Plan::needs_final`, `find_nucleus` comes first.
INLINE Token attempt_top_p(RandomBits bits) {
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
    if (mass - weight < limit) return token;
    int side = plan.needs_final ? side_of_cut(token, limit) : 0;
    if (side ? side > 0 : weigh_less_before(token, limit, mass)) return token;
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

// Fills in `Shared::nucleus`. The kept set and the tiles' masses stay as they are.
NOINLINE void find_nucleus() {
  Shared& sh = shared();
  double mass = weigh_kept(), target = top_p_share() * mass;
  Cut cut = {{0, -1}};
  // Most nuclei are a few tokens. The tiles' maxima then hold most of their mass.
  if (!sh.view.shortlisted && mass_of_maxima() >= 0.85f * float(target)) {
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
  publish(sh.nucleus, {mass, cut});
}

// Then narrows the kept set to the nucleus. `drawn`, unless its id is -1, has been accepted
// already, and stays in whatever the rounding.
NOINLINE void keep_nucleus(Token drawn) {
  auto [mass, cut] = shared().nucleus;
  double target = top_p_share() * mass;
  if (cut.token.id < 0) {
    measure();
    cut = find_cut(target, true, fmaxf(floor_for_mass(mass - target), floor_from_maxima(target)));
  }
  if (cut.token.id < 0) return;
  if (drawn.id >= 0 && !ranks_within(drawn.value, drawn.id, cut.token)) return keep_through(drawn);
  keep_through(cut.token, clipped_weight(cut.rest, view_softmax()(cut.token.value), target <= 1));
}

INLINE void keep_top_p() { find_nucleus(), keep_nucleus({0, -1}); }
