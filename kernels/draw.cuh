// From the scan's summaries to a token. The whole block calls every function here.
//
// A draw is the inverse CDF of the kept set in id order. One kind of row gets there by rejection:
// where top-p of at least `kRejectFrom` is the last filter and top-k is off, up to `kAttempts`
// draws from the set before top-p come first, and the first that top-p would keep is taken.

INLINE RandomBits row_random(unsigned purpose, unsigned attempt = 0) {
  const Plan& plan = shared().row.plan;
  return philox(plan.seed, plan.position, purpose, attempt);
}

struct Drawn {
  Token token;  // the id is -1 if nothing is kept
  double mass;  // of the set that it was drawn from
};

// Draws from the kept set: first a tile, then a token in it.
NOINLINE Drawn draw_kept(double u) {
  Shared& sh = shared();
  measure();
  if (warp() == 0) {
    find_in_floats(shared_offset(&sh.tiles[0].mass), 2, sh.row.tiles, u, 0, false);
    Found tile = sh.found;
    int id = span_id(max(tile.index, 0));
    Span span = read_span(id), weights = kept_weights(span, id, view_weigher());
#pragma unroll
    for (int j = 0; j < kSpan; ++j) {
      sh.list.value[lane() * kSpan + j] = span.z[j];
      sh.list.weight[lane() * kSpan + j] = weights.z[j];
    }
    __syncwarp();
    double within = (tile.target - tile.before) / tile.term;
    find_in_floats(shared_offset(sh.list.weight), 1, tile.index >= 0 ? kTile : 0, within, 0, false);
    if (lane() == 0) {
      int place = sh.found.index;
      sh.drawn = place < 0 ? Token{0, -1} : Token{sh.list.value[place], tile.index * kTile + place};
      sh.found.total = tile.total;
    }
  }
  __syncthreads();
  Drawn drawn = {sh.drawn, sh.found.total};
  __syncthreads();
  return drawn;
}

// Draws from the first n tokens of the list. If `last_weight` is above 0, the last has that weight.
INLINE Token draw_listed(int n, float last_weight, double u) {
  auto& list = shared().list;
  Token* by_id = reinterpret_cast<Token*>(list.key);
  rank_all_pairs(
      n, [&](int j, int item) { return list.token[j].id < list.token[item].id; },
      [&](int item, int place) {
        by_id[place] = list.token[item];
        list.value[place] = item == n - 1 && last_weight > 0 ? last_weight : list.weight[item];
      });
  if (warp() == 0) {
    find_in_floats(shared_offset(list.value), 1, n, u, 0, false);
    int place = shared().found.index;
    if (lane() == 0) shared().drawn = place < 0 ? Token{0, -1} : by_id[place];
  }
  __syncthreads();
  Token token = shared().drawn;
  __syncthreads();
  return token;
}

// Whether the kept tokens that rank before `token` weigh less than `limit`. The tile masses often
// settle that alone; otherwise tiles are read until it is settled.
NOINLINE bool weigh_less_before(Token token, float limit) {
  Shared& sh = shared();
  Weigher weigher = view_weigher();
  float mass = 0;
  for (int t = threadIdx.x; t < sh.row.tiles; t += kThreads)
    if (sh.tiles[t].top >= token.value) mass += sh.tiles[t].mass;
  mass = block_sum(mass);
  if (mass - weigher(token.value) < limit) return true;
  int tiles = list_tiles(token.value);
  constexpr int kRound = 8 * kWarps;
  float before = 0, read = 0;
  for (int begin = 0;; begin += kRound) {
    visit_listed(begin, min(begin + kRound, tiles), [&](const Span& span, int id) {
      if (id / kTile == token.id / kTile) {
#pragma unroll
        for (int j = 0; j < kSpan; ++j)
          if (ranks_within(span.z[j], id + j + 1, token)) before += weigher(span.z[j]);
      } else {
        float least = id < token.id ? token.value : nextafterf(token.value, INF);
        Span weights = weigh(span, weigher);
#pragma unroll
        for (int j = 0; j < kSpan; ++j) weights.z[j] = span.z[j] >= least ? weights.z[j] : 0;
        before += span_sum(weights);
      }
      if (lane() == 0) read += sh.tiles[id / kTile].mass;
    });
    float at_least = block_sum(before);
    if (at_least >= limit || begin + kRound >= tiles) return at_least < limit;
    if (at_least + (mass - block_sum(read)) < limit) return true;
  }
}

// Top-p keeps a token while the mass before it is below this share. The slack decides in favour of
// the rule where that mass equals p but for the rounding of p.
INLINE double top_p_share() { return shared().row.plan.top_p * (1 - 0x1p-23); }

// The rejection attempts of top-p. The id is -1 if all fail.
INLINE Token attempt_top_p() {
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    RandomBits bits = row_random(kTopPAttempt, attempt);
    Drawn drawn = draw_kept(uniform(bits.first));
    if (drawn.token.id < 0) break;
    double limit = top_p_share() * drawn.mass;
    if (shared().row.plan.clipped)
      limit -= uniform(bits.second) * view_weigher()(drawn.token.value);
    if (weigh_less_before(drawn.token, limit)) return drawn.token;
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

// Narrows the kept set to the nucleus. `drawn`, unless its id is -1, has been accepted already, and
// stays in whatever the rounding.
NOINLINE void keep_top_p(Token drawn) {
  Shared& sh = shared();
  double mass = kept_mass(), target = top_p_share() * mass;
  // Most nuclei are a few tokens.
  int n = list_through({bound_rank(32), kIntMax});
  Found found = block_find(sh.list.weight, 1, max(n, 0), 0, target, true);
  Cut cut = {sh.list.token[max(found.index, 0)], float(target - found.before)};
  if (found.total < target) cut = find_cut(target, true, floor_for_mass(mass - target));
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
INLINE Token best_token() {
  Token best = list_best(1) ? shared().list.token[0] : Token{0, -1};
  __syncthreads();
  return best;
}

// Applies the row's filters and draws. If `plan.needs_final` is set and the choice is not certain,
// the view ends up narrowed to the distribution of the draw.
INLINE Choice choose(const Workspace* workspace) {
  Shared& sh = shared();
  const Row& row = sh.row;
  const Plan& plan = row.plan;
  Token token = open_view(row.logits, row.active & kEditingLayers, plan.scale, plan.detail,
                          workspace->sampled);
  if (!(token.value > -INF)) return {{0, -1}, false};
  if (plan.top_k == 1 || token.value == INF)
    return {plan.detail == kBestId ? token : best_token(), true};

  filter_early();
  bool late = row.active & kLateLayers;
  if (plan.top_k && plan.top_k <= kListSize) {
    int n = list_best(plan.top_k);
    float last_weight = 0;
    if (plan.top_p < 1) {
      Found found = block_find(sh.list.weight, 1, n, top_p_share(), 0, true);
      n = found.index + 1;
      last_weight = clipped_weight(found.target - found.before, found.term, n == 1);
    }
    if (n == 0) return {{0, -1}, false};
    if (late || plan.needs_final) keep_through(sh.list.token[n - 1], last_weight);
    if (!late) return {draw_listed(n, last_weight, uniform(row_random(kDraw).first)), false};
  } else {
    token.id = -1;
    if (plan.top_k) {
      Token last = find_cut(plan.top_k, false, bound_rank(plan.top_k)).token;
      if (last.id >= 0) keep_through(last);
    } else if (!late && plan.top_p < 1 && plan.top_p >= kRejectFrom) {
      token = attempt_top_p();
    }
    if (plan.top_p < 1 && (token.id < 0 || plan.needs_final)) keep_top_p(token);
    if (token.id >= 0) return {token, false};
  }
  filter_late();
  return {draw_kept(uniform(row_random(kDraw).first)).token, false};
}
