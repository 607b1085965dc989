// Rejection sampling of one draft token. The view is the target distribution p, and the draft was
// drawn from q.
//
// The draft is accepted with probability p / q. Otherwise the token comes from max(p - q, 0), by
// attempts that each read one tile: draw y from p, and take it with probability 1 - q(y) / p(y).
// The draft counts as attempt 0. A thread each finds the tiles of all `kResidualAttempts`, and then
// every warp reads one at a time. If all fail, one pass over p and q sums the residual itself.

#include "select/draw.cuh"

static_assert(kResidualAttempts % kWarps == 0 && kResidualAttempts <= kThreads);

// A row of q. It is 0 from `width` on, so a width of 0 stands for no draft.
struct DraftProbs {
  const float* of;
  int width;
};

struct Attempt {
  int tile;       // -1 if there is no token to try
  double within;  // the token lies at this fraction of the tile's mass
  double chance;  // decides whether it is taken
};

struct Attempts {
  Fixed through[kThreads];  // the mass up to the last of each thread's tiles
  Attempt of[kResidualAttempts];
};
static_assert(sizeof(Attempts) <= sizeof(Shared::histogram));

INLINE Attempts& attempts() { return *reinterpret_cast<Attempts*>(&shared().histogram); }

// Any thread: a tile's share of the mass, given the reciprocal of the whole.
INLINE Fixed tile_share(int tile, float unit) {
  return __float2ull_rn(shared().tiles[tile].mass * unit * 0x1p60f);
}

// The whole block: fills in `Attempts::through`.
INLINE void accumulate_tiles(float unit) {
  Fixed sum = 0, *totals = shared().warp_totals;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) sum += tile_share(own_tile(i), unit);
  sum = warp_inclusive_sum(sum);
  if (lane() == 31) totals[warp()] = sum;
  __syncthreads();
  attempts().through[threadIdx.x] = sum + warp_sum(lane() < warp() ? totals[lane()] : 0);
  __syncthreads();
}

// Any thread: the attempt whose token lies at the fraction u of the tiles' mass.
INLINE Attempt locate(double u, double chance, float unit) {
  const Fixed* through = attempts().through;
  Fixed total = through[kThreads - 1], point = min(Fixed(u * double(total)), total - 1);
  int owner = 0, tile = -1;
#pragma unroll
  for (int step = kThreads / 2; step; step /= 2)
    owner += through[owner + step - 1] <= point ? step : 0;
  Fixed rest = point - (owner ? through[owner - 1] : 0), part = 0, whole = 1;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    Fixed share = tile_share(owner * kOwn + i, unit);
    if (rest < share) tile = owner * kOwn + i, part = rest, whole = share;
    rest -= share;
  }
  return {tile, double(part) / double(whole), chance};
}

// The whole block: plans all attempts. With `exact`, attempt 0 is a draw like the others.
INLINE void plan_attempts(bool exact, int draft, float mass) {
  float unit = __fdividef(1, fmaxf(mass, 1e-37f));
  accumulate_tiles(unit);
  if (int attempt = threadIdx.x; attempt < kResidualAttempts) {
    bool is_draft = attempt == 0 && !exact;
    RandomBits bits = row_random(is_draft ? kAcceptDraft : kResidual, attempt);
    Attempt drawn = locate(uniform(bits.first), uniform(bits.second), unit);
    attempts().of[attempt] = {is_draft ? draft >> 8 : drawn.tile, drawn.within, drawn.chance};
  }
  __syncthreads();
}

// Any thread: a span of q. A NaN counts as 0.
INLINE Span draft_span(DraftProbs q, int id) {
  int left = q.width - id;
  Span span;
#pragma unroll
  for (int j = 0; j < kSpan; ++j) span.z[j] = j < left ? fmaxf(global(q.of)[id + j], 0) : 0;
  return span;
}

// Any thread: what p's weights exceed those of q by, where p's weigh `mass` in all.
INLINE Span excess(Span weights, const Span& q, float mass) {
#pragma unroll
  for (int j = 0; j < kSpan; ++j) weights.z[j] = fmaxf(weights.z[j] - q.z[j] * mass, 0);
  return weights;
}

// One whole warp: the token of a tile at this fraction of its weights, or -1 if all are 0.
INLINE int find_in_tile(const Span& weights, int id, double fraction) {
  double sum = span_sum(weights), through = warp_inclusive_sum(sum);
  float rest = fraction * shuffle(through, 31) - (through - sum);
  int found = -1;
#pragma unroll
  for (int j = 0; j < kSpan; rest -= weights.z[j++])
    if ((weights.z[j] > 0) & (rest >= 0)) found = id + j;
  return warp_max(found);
}

// One whole warp: asks for what an attempt will read of q.
INLINE void prefetch_attempt(int number, DraftProbs q) {
  int id = span_id(attempts().of[min(number, kResidualAttempts - 1)].tile);
  if (unsigned(id) < unsigned(q.width)) prefetch(q.of + id);
}

// One whole warp: makes an attempt, and returns its token to the lane that holds it if it succeeds.
// Every other id is -1. With `exact`, the tiles' masses are those of the residual.
INLINE Token make_attempt(int number, bool exact, int draft, DraftProbs q, float mass) {
  Attempt attempt = attempts().of[number];
  if (attempt.tile < 0) return {0, -1};
  int id = span_id(attempt.tile);
  Span span = read_span(id), weights = kept_weights(span, id, view_softmax());
  Span drafted = draft_span(q, id);
  if (exact) weights = excess(weights, drafted, mass);
  bool is_draft = number == 0 && !exact;
  int token = is_draft ? draft : find_in_tile(weights, id, attempt.within), j = token - id;
  double weight = element(weights, j), rival = element(drafted, j) * mass;
  bool taken =
      is_draft ? attempt.chance * rival < weight : attempt.chance * weight < weight - rival;
  return {element(span, j), (unsigned(j) < kSpan) & (taken | exact) ? token : -1};
}

// The whole block: replaces the tiles' masses with those of the residual.
NOINLINE void measure_residual(DraftProbs q, float mass) {
  Shared& sh = shared();
  SoftmaxScale softmax = view_softmax();
  visit_queued(0, queue_tiles(-INF, true), [&](const Span& span, int id) {
    Span weights = excess(kept_weights(span, id, softmax), draft_span(q, id), mass);
    float sum = warp_sum(span_sum(weights));
    if (lane() == 0) sh.tiles[id / kTile].mass = sum;
  });
  publish(sh.view.measured, false);
}

// The whole block: the draft, or what replaces it. Without a draft (-1), this draws from what
// `weight` * p exceeds q by.
NOINLINE Token accept_or_resample(int draft, DraftProbs q, float weight) {
  float whole = kept_mass(), mass = whole / weight;
#pragma unroll 1
  for (int first = 0; first <= kResidualAttempts; first += kWarps) {
    bool exact = first == kResidualAttempts;
    int number = exact ? 0 : first + warp();
    if (exact) measure_residual(q, mass);
    if (exact || first == 0) {
      plan_attempts(exact, draft, whole);
      prefetch_attempt(number, q);
    }
    prefetch_attempt(number + kWarps, q);
    Token token = make_attempt(number, exact, draft, q, mass);
    int winner = block_min(token.id >= 0 ? int(threadIdx.x) : kIntMax);
    if (winner == kIntMax) continue;
    if (threadIdx.x == winner) shared().drawn = token;
    __syncthreads();
    return shared().drawn;
  }
  // p exceeds q nowhere, which takes rounding or a q that sums to more than 1.
  return draw_kept(uniform(row_random(kResidual).first)).token;
}
