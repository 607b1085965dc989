// Raw log-probs for a row that draws from candidates, found while one warp cuts and draws.
//
// The n-th candidate's value is a guess at a floor for the n best raw logits. Too few tokens reach
// it if k < n or edits have raised some, and too many after heavy penalties or masks; then
// `score_choice` selects again. The whole block calls these functions in order, with a barrier
// after each of the first two.

#include "select/candidates.cuh"

constexpr int kRawWarps = kWarps - 1;  // the last one draws
constexpr int kRawTiles = 2 * kRawWarps;

INLINE bool warp_owns_tiles() { return warp() * 32 * kOwn < kMaxTiles; }

// Queues the tiles that reach the guess from the first n candidates.
INLINE void queue_raw_tiles(const Summary* summaries, int n) {
  Shared& sh = shared();
  int wanted = min(sh.row.plan.logprobs, n);
  float floor = wanted ? sh.candidates.token[wanted - 1].value : INF, top = -INF;
  clear_candidates();
  if (threadIdx.x == 0) sh.raw.floor = floor, sh.raw.searched = true;
  if (warp_owns_tiles()) {
    OwnTiles own(summaries);
    top = own.warp_top();
    queue_own_tiles(sh.raw.tiles, [&](int i) { return own.of[i].top >= floor; });
  }
  if (lane() == 0) sh.raw.tops[warp()] = top, sh.masses[warp()] = 0;
}

// Gathers their tokens that reach it, and posts the row's mass.
INLINE void gather_raw(const Summary* summaries) {
  Shared& sh = shared();
  if (warp_owns_tiles()) {
    OwnTiles own(summaries);
    SoftmaxScale softmax(warp_max(sh.raw.tops[lane() % kWarps]), kUnitScale);
    float mass = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) mass += __fmul_rn(own.of[i].mass, softmax(own.of[i].top));
    mass = warp_sum(mass);
    if (lane() == 0) sh.masses[warp()] = mass;
    if (threadIdx.x == 0) sh.raw.top = softmax.top;
  }
  if (warp() >= kRawWarps || sh.raw.tiles > kRawTiles) return;
  bool full = false;
#pragma unroll 1
  for (int i = kRawWarps - 1 - warp(); i < sh.raw.tiles; i += kRawWarps) {
    int id = span_id(sh.tile_queue[i]);
    Span span = unpack(load_span(sh.row.reference, sh.row.vocab, id));
    bool hits[kSpan];
#pragma unroll
    for (int j = 0; j < kSpan; ++j) hits[j] = span.z[j] >= sh.raw.floor;
    gather(hits, span, SpanKeys(span, id), full);
  }
}

// Any thread: whether the candidates' keys are those of the best raw tokens, and the mass is
// posted.
INLINE bool raw_search_succeeded() {
  const Shared& sh = shared();
  return sh.raw.searched && (fabsf(sh.raw.top) < INF) & (sh.gathered >= sh.row.plan.logprobs) &
                                (sh.gathered <= kMaxCandidates);
}
