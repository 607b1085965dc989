// Rejection sampling of one draft token. The view is the target distribution p, and the draft was
// drawn from q.
//
// The draft is accepted with probability p / q. Otherwise the token comes from max(p - q, 0), by
// attempts that each read one tile: draw y from p, and take it with probability 1 - q(y) / p(y).
// Every warp makes one attempt at a time, and the draft counts as attempt 0. If all
// `kResidualAttempts` fail, one pass over p and q sums the residual itself.

static_assert(kResidualAttempts % kWarps == 0);

// Any thread: a span of q, which may be null for all zeros. A NaN counts as 0.
NOINLINE Span draft_span(const float* q, int id) {
  int left = q ? shared().row.vocab - id : 0;
  Span span;
#pragma unroll
  for (int j = 0; j < kSpan; ++j) span.z[j] = j < left ? fmaxf(global(q)[id + j], 0) : 0;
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
  float rest = fraction * __shfl_sync(kAllLanes, through, 31) - (through - sum);
  int found = -1;
#pragma unroll
  for (int j = 0; j < kSpan; rest -= weights.z[j++])
    if ((weights.z[j] > 0) & (rest >= 0)) found = id + j;
  return __reduce_max_sync(kAllLanes, found);
}

// One whole warp: makes an attempt, and returns its token to the lane that holds it if it succeeds.
// Every other id is -1. With `exact`, the tiles' masses are those of the residual.
NOINLINE Token attempt_token(int attempt, bool exact, int draft, const float* q, float mass) {
  const Shared& sh = shared();
  bool is_draft = attempt == 0 && !exact;
  RandomBits bits = row_random(is_draft ? kAcceptDraft : kResidual, attempt);
  double u = uniform(bits.first);
  Found tile = {draft >> 8};
  if (!is_draft)
    tile = warp_find(sh.row.tiles, [&](int t) { return sh.tiles[t].mass; }, u, 0, false);
  if (tile.index < 0) return {0, -1};

  int id = span_id(tile.index);
  if (q && id < sh.row.vocab) prefetch(q + id);
  Span span = read_span(id), weights = kept_weights(span, id, view_weigher());
  Span drafted = draft_span(q, id);
  if (exact) weights = excess(weights, drafted, mass);
  int token = is_draft ? draft : find_in_tile(weights, id, (tile.target - tile.before) / tile.term);
  if (unsigned(token - id) >= kSpan) return {0, -1};
  int j = token - id;
  double weight = element(weights, j), rival = element(drafted, j) * mass;
  bool taken =
      exact || (is_draft ? u * rival < weight : uniform(bits.second) * weight < weight - rival);
  return {element(span, j), taken ? token : -1};
}

// The whole block: replaces the tiles' masses with those of the residual.
NOINLINE void measure_residual(const float* q, float mass) {
  Shared& sh = shared();
  Weigher weigher = view_weigher();
  visit_listed(0, list_tiles(-INF, true), [&](const Span& span, int id) {
    Span weights = excess(kept_weights(span, id, weigher), draft_span(q, id), mass);
    float sum = warp_sum(span_sum(weights));
    if (lane() == 0) sh.tiles[id / kTile].mass = sum;
  });
  publish(sh.view.measured, false);
}

// The whole block: the draft, or what replaces it. Without a draft (-1), q is null and this draws
// from p. If p exceeds q nowhere, which takes rounding or a q that sums to more than 1, `fallback`
// stands.
INLINE Token accept_or_resample(int draft, const float* q, Token fallback) {
  float mass = kept_mass();
#pragma unroll 1
  for (int first = 0; first <= kResidualAttempts; first += kWarps) {
    bool exact = first == kResidualAttempts;
    if (exact) measure_residual(q, mass);
    Token token = attempt_token(exact ? 0 : first + warp(), exact, draft, q, mass);
    int winner = block_min(token.id >= 0 ? int(threadIdx.x) : kIntMax);
    if (winner == kIntMax) continue;
    if (threadIdx.x == winner) shared().drawn = token;
    __syncthreads();
    return shared().drawn;
  }
  return fallback;
}
