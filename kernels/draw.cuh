// From the scan's summaries to a token. The whole block calls every function here.
//
// A draw is the inverse CDF of the kept set in id order. One kind of row gets there by rejection:
// where top-p of at least `kRejectFrom` is the last filter and top-k is off, up to `kAttempts`
// draws from the set before top-p come first, and the first that top-p would keep is taken.

NOINLINE RandomBits row_random(unsigned purpose, unsigned attempt = 0) {
  const Plan& plan = shared().row.plan;
  return philox(plan.seed, plan.position, purpose, attempt);
}

struct Drawn {
  Token token;  // the id is -1 if nothing is kept
  float mass;   // of the set that it was drawn from
};

// Draws from the kept set: first a tile, then a token in it.
NOINLINE Drawn draw_kept(double u) {
  Shared& sh = shared();
  measure();
  // Weights are relative to the row's best token. If that is out, all the others may be tiny.
  float unit = sh.kept.first.value < INF ? 1 / fmaxf(kept_mass(), 1e-37f) : 1;
  Fixed masses[kOwn], sum = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    sum += masses[i] = __float2ull_rn(sh.tiles[own_tile(i)].mass * unit * 0x1p42f);
  Pick tile = pick(sum, u);
  if (tile.mine) {
#pragma unroll
    for (int i = 0; i < kOwn; tile.rest -= masses[i++])
      if (tile.rest < masses[i])
        sh.found.index = own_tile(i), sh.found.target = tile.rest, sh.found.term = masses[i];
    sh.drawn = {0, -1};
  }
  __syncthreads();
  if (tile.total == 0) return {{0, -1}, 0};

  int id = sh.found.index * kTile + threadIdx.x;
  float z = -INF;
  if (threadIdx.x < kTile && id < sh.row.vocab) {
    z = sh.view.direct & !sh.view.narrowed ? load_value(sh.view.logits, id)
                                           : element(read_span(id / kSpan * kSpan), id % kSpan);
  }
  double within = sh.found.target / sh.found.term;
  float weight = id == sh.kept.clipped_id && z > -INF ? sh.kept.clipped_weight : view_weigher()(z);
  if (pick(__float2ull_rn(weight * unit * 0x1p54f), within).mine) sh.drawn = {z, id};
  __syncthreads();
  return {sh.drawn, float(tile.total) * 0x1p-42f * __fdividef(1, unit)};
}

constexpr float kListedOne = 0x1p53f;  // the best token's weight in a sum over the list

// Draws from the first n tokens of the list. If `last_weight` is above 0, the last has that weight.
INLINE Token draw_listed(int n, float last_weight, double u) {
  Shared& sh = shared();
  auto& list = sh.list;
  Token* by_id = reinterpret_cast<Token*>(list.key);
  if (threadIdx.x == 0) sh.drawn = {0, -1};
  rank_all_pairs(
      n, [&](int item) { return ~list.token[item].id; },
      [&](int item, int place) {
        by_id[place] = list.token[item];
        list.value[place] = item == n - 1 && last_weight > 0 ? last_weight : list.weight[item];
      });
  float weight = threadIdx.x < n ? list.value[threadIdx.x] : 0;
  if (pick(__float2ull_rn(weight * kListedOne), u).mine) sh.drawn = by_id[threadIdx.x];
  __syncthreads();
  return sh.drawn;
}

// Any thread: the weight of a span's tokens that rank before `token`.
INLINE float weight_before(const Span& span, int id, Token token, const Weigher& weigher) {
  Span weights = weigh(span, weigher);
#pragma unroll
  for (int j = 0; j < kSpan; ++j)
    weights.z[j] = ranks_within(span.z[j], id + j + 1, token) ? weights.z[j] : 0;
  return span_sum(weights);
}

// One whole warp: `weight_before` over its share of some listed tiles of a direct view, but for the
// two spans that need care: that of `token`, and one cut short by the end of the vocabulary.
INLINE float weight_before_quickly(int begin, int end, Token token, const Weigher& weigher) {
  int own_span = token.id / kSpan * kSpan, cut_span = shared().row.vocab / kSpan * kSpan;
  float above = nextafterf(token.value, INF), sum = 0;
#pragma unroll 1
  for (int i = begin + warp(); i < end; i += kAhead * kWarps) {
    int ids[kAhead];
    listed_ids(i, end, ids);
    Batch batch = load_stored(ids);
#pragma unroll
    for (int u = 0; u < kAhead; ++u) {
      Span span = unpack(batch.of[u]), weights = weigh(span, weigher);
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
  Weigher weigher = view_weigher();
  constexpr int kRound = 128;
  int tiles = list_tiles(token.value);
  float before = 0, read = 0;
  bool quick = sh.view.direct && tiles > kWarps;  // a floor is below the token, and changes nothing
  if (quick && threadIdx.x >= kThreads - 2) {
    int own_span = token.id / kSpan * kSpan, cut_span = sh.row.vocab / kSpan * kSpan;
    int id = threadIdx.x % 2 ? own_span : cut_span;
    if (id < sh.row.vocab && (threadIdx.x % 2 || cut_span != own_span))
      before = weight_before(read_span(id), id, token, weigher);
  }
#pragma unroll 1
  for (int begin = 0;; begin += kRound) {
    int end = min(begin + kRound, tiles);
    if (quick) {
      before += weight_before_quickly(begin, end, token, weigher);
    } else {
      visit_listed(begin, end, [&](const Span& span, int id) {
        before += weight_before(span, id, token, weigher);
      });
    }
    if (begin + threadIdx.x < end) read += sh.tiles[sh.listed[begin + threadIdx.x]].mass;
    float at_least = block_sum(before);
    if (at_least >= limit || end == tiles) return at_least < limit;
    if (at_least + (mass - block_sum(read)) < limit) return true;
  }
}

// Top-p keeps a token while the mass before it is below this share. The slack decides in favour of
// the rule where that mass equals p but for the rounding of p.
INLINE double top_p_share() { return shared().row.plan.top_p * (1 - 0x1p-23); }

// The rejection attempts of top-p, given the first one's bits. The id is -1 if all fail.
NOINLINE Token attempt_top_p(RandomBits bits) {
#pragma unroll 1
  for (int attempt = 1;; bits = row_random(kTopPAttempt, attempt++)) {
    Drawn drawn = draw_kept(uniform(bits.first));
    Token token = drawn.token;
    if (token.id < 0) break;
    float weight = view_weigher()(token.value), limit = top_p_share() * drawn.mass;
    if (shared().row.plan.clipped) limit -= uniform(bits.second) * weight;
    // All that ranks before the token lies in tiles that reach its value: often bound enough.
    float mass = mass_of_tiles(token.value);
    if (mass - weight < limit || weigh_less_before(token, limit, mass)) return token;
    if (attempt == kAttempts) break;
  }
  return {0, -1};
}

// What the last token of top-p keeps of its weight, or 0 for all of it.
INLINE float clipped_weight(float rest, float weight, bool is_best) {
  return shared().row.plan.clipped && !is_best && rest < weight ? fmaxf(rest, 1e-37f) : 0;
}

// A floor below which the kept tokens together weigh less than `mass`.
INLINE float floor_for_mass(float mass) {
  return view_weigher().value_at(0.5f * mass / shared().row.vocab);
}

// A floor above which the kept tokens weigh at least `mass`, if the tiles' maxima alone do.
INLINE float floor_from_maxima(float mass) {
  Weigher weigher = view_weigher();
  float sum = 0, least = INF;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    Summary tile = shared().tiles[own_tile(i)];
    if (tile.mass > 0) sum += weigher(tile.top), least = fminf(least, tile.top);
  }
  return block_sum(sum) > 1.001f * mass ? block_min(least) : -INF;
}

// The last of the list's first n tokens that top-p keeps, as its place and what is left for it.
INLINE Found cut_listed(int n) {
  Shared& sh = shared();
  float weight = threadIdx.x < n ? sh.list.weight[threadIdx.x] : 0;
  Pick last = pick(__float2ull_rn(weight * kListedOne), top_p_share(), true);
  if (last.mine) sh.found = {int(threadIdx.x), 0, weight, float(last.rest + 1) / kListedOne};
  __syncthreads();
  return last.total ? sh.found : Found{-1};
}

// Narrows the kept set to the nucleus. `drawn`, unless its id is -1, has been accepted already, and
// stays in whatever the rounding.
NOINLINE void keep_top_p(Token drawn) {
  Shared& sh = shared();
  double mass = kept_mass(), target = top_p_share() * mass;
  // Most nuclei are a few tokens.
  int n = list_through({bound_rank(kRoundTiles - 16), kIntMax});
  Found found = block_find(sh.list.weight, 1, max(n, 0), 0, target, true);
  Cut cut = {sh.list.token[max(found.index, 0)], float(target - found.before)};
  if (found.total < target)
    cut = find_cut(target, true, fmaxf(floor_for_mass(mass - target), floor_from_maxima(target)));
  if (cut.token.id < 0) return;
  if (drawn.id >= 0 && !ranks_within(drawn.value, drawn.id, cut.token)) return keep_through(drawn);
  keep_through(cut.token, clipped_weight(cut.rest, view_weigher()(cut.token.value), target <= 1));
}

struct Choice {
  Token token;   // the id is -1 if the row has failed
  bool certain;  // no other token could have been chosen, and the view may not be narrowed
};

// Defined in hooks.cuh, after the filters.
INLINE void filter_early();
INLINE void filter_late();

// The lowest id among the view's maxima.
NOINLINE Token best_token() {
  Token best = list_best(1) ? shared().list.token[0] : Token{0, -1};
  __syncthreads();
  return best;
}

// Whether the row's draw starts with rejection attempts.
INLINE bool tries_rejection(const Row& row) {
  const Plan& plan = row.plan;
  return !plan.top_k & !(row.active & kLateLayers) & (plan.top_p < 1) & (plan.top_p >= kRejectFrom);
}

// `choose`, once the view is open, for a row that has filters.
NOINLINE Token choose_filtered() {
  Shared& sh = shared();
  const Plan& plan = sh.row.plan;
  unsigned active = sh.row.active;
  if (active & kEarlyLayers) filter_early();
  bool late = active & kLateLayers;
  if (plan.top_k && plan.top_k <= kListSize) {
    int n = list_best(plan.top_k);
    float last_weight = 0;
    if (plan.top_p < 1) {
      Found last = cut_listed(n);
      n = last.index + 1;
      last_weight = clipped_weight(last.target, last.term, n == 1);
    }
    if (n == 0) return {0, -1};
    if (late || plan.needs_final) keep_through(sh.list.token[n - 1], last_weight);
    if (!late) return draw_listed(n, last_weight, uniform(sh.first_bits.first));
  } else if (tries_rejection(sh.row)) {
    Token token = attempt_top_p(sh.first_bits);
    if (token.id < 0 || plan.needs_final) keep_top_p(token);
    return token.id >= 0 ? token : draw_kept(uniform(row_random(kDraw).first)).token;
  } else {
    if (plan.top_k) {
      Token last = find_cut(plan.top_k, false, bound_rank(plan.top_k)).token;
      if (last.id >= 0) keep_through(last);
    }
    if (plan.top_p < 1) keep_top_p({0, -1});
  }
  if (late) filter_late();
  return draw_kept(uniform(sh.first_bits.first)).token;
}

// Applies the row's filters and draws. If `plan.needs_final` is set and the choice is not certain,
// the view ends up narrowed to the distribution of the draw.
INLINE Choice choose(const Workspace* workspace) {
  Shared& sh = shared();
  const Row& row = sh.row;
  Plan plan = row.plan;
  unsigned active = row.active;
  // The last warp has the fewest tiles to load, so it makes the random numbers meanwhile.
  if (threadIdx.x == kThreads - 1 && plan.top_k != 1)
    sh.first_bits = row_random(tries_rejection(row) ? kTopPAttempt : kDraw);
  Token best =
      open_view(row.logits, active & kEditingLayers, plan.scale, plan.detail, workspace->sampled);
  if (!(best.value > -INF)) return {{0, -1}, false};
  if (plan.detail == kBestId) return {best, true};
  if ((plan.top_k == 1) | (best.value == INF)) return {best_token(), true};
  bool filtered = plan.top_k | (plan.top_p < 1) | (active & (kEarlyLayers | kLateLayers));
  return {filtered ? choose_filtered() : draw_kept(uniform(sh.first_bits.first)).token, false};
}
