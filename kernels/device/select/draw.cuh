// Draws a token from the kept set. The whole block calls every function here.
//
// A draw inverts the CDF of the kept set in id order, so it needs no sort. Say three tiles have the
// masses 2, 5 and 3, and the uniform number is 0.45. The point 4.5 lies half way through the second
// tile, so that tile alone is read again, and the token at half its mass is taken.

#include "select/candidates.cuh"
#include "select/measure.cuh"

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
  bool plain = view.direct & (id + kSpan <= shared().row.vocab);
  Packed stored = load_aligned<false>(view.logits, plain ? kIntMax : 0, id);
  double u = shuffle(double(rest) / double(mass), from);  // while that travels
  Span span = plain ? unpack(stored) : edited_span(view.logits, view.edits, id);
  if (view.narrowed) span = narrowed_span(span, id);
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
    Token token = narrowed_token(sh.shortlist.of[i], sh.kept);
    bool clipped = (token.id == sh.kept.clipped_id) & (token.value > -INF);
    candidates.token[i] = token;
    candidates.weight[i] = clipped ? sh.kept.clipped_weight : view_softmax()(token.value);
  }
  __syncthreads();
  order_candidates(n);
  __syncthreads();
  return draw_candidate(n, n, 0, u);
}
