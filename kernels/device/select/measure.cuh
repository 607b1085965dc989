// The mass of the kept set, tile by tile. The whole block calls every function here that does not
// say otherwise.

#include "select/view.cuh"

// `measure_tiles` from a whole shortlist. A tile's tokens are summed relative to its best one, in
// integers, so their order does not matter.
NOINLINE void measure_shortlist() {
  Shared& sh = shared();
  int* tops = reinterpret_cast<int*>(sh.histogram.high);
  unsigned* sums = sh.histogram.low;
  static_assert(!kShortlistSize || kOwn * kThreads <= kBins);
  // Otherwise a tile that keeps any token keeps its best.
  bool new_tops = (sh.kept.first.value < INF) | (sh.kept.clipped_id >= 0);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    tops[own_tile(i) % kBins] = order_key(new_tops ? -INF : sh.tiles[own_tile(i)].top);
    sums[own_tile(i) % kBins] = 0;
  }
  __syncthreads();
  if (new_tops) {
    visit_shortlist(
        [&](Token token, float) { atomicMax(&tops[token.id >> 8], order_key(token.value)); });
    __syncthreads();
  }
  SoftmaxScale softmax = view_softmax();
  int clipped_id = sh.kept.clipped_id;
  visit_shortlist([&](Token token, float weight) {
    float top = from_order_key(tops[token.id >> 8]);
    float share = SoftmaxScale(top, softmax.scale)(token.value);
    if (token.id == clipped_id) share = fmaxf(fminf(weight / softmax(top), 1), 0x1p-23f);
    atomicAdd(&sums[token.id >> 8], unsigned(share * 0x1p23f + 0.5f));
  });
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    unsigned sum = sums[own_tile(i) % kBins];
    Summary& tile = sh.tiles[own_tile(i)];
    tile.mass = -0.f;  // as in `queue_tiles`
    if (!sum) continue;
    tile.top = from_order_key(tops[own_tile(i) % kBins]);
    tile.mass = sum * 0x1p-23f * softmax(tile.top);
  }
  if (threadIdx.x == 0) sh.view.measured = true;
  __syncthreads();
}

// A tile's mass gets the very bits that the scan would give it, had a mask removed the same tokens.
// With `counts`, it also finds `View::size`.
NOINLINE void measure_tiles(bool counts) {
  Shared& sh = shared();
  if (shortlist_is_whole()) return measure_shortlist();
  SoftmaxScale softmax = view_softmax();
  float least = softmax.least_drawable();
  bool only_counts = sh.view.measured;
  int tiles = queue_tiles(only_counts ? least : -INF, !only_counts);
  int clipped_tile = sh.kept.clipped_id >> 8, count = 0;
  if (threadIdx.x == 0) sh.view.measured = true;
  visit_queued(0, tiles, [&](const Span& span, int id) {
    float top = warp_max(span_max(span));
    SoftmaxScale own(id >> 8 == clipped_tile ? softmax.top : top, softmax.scale);
    float mass = warp_sum(span_sum(kept_weights(span, id, own))) * softmax(own.top);
    if (lane() == 0) sh.tiles[unsigned(id) / kTile] = {top, mass};
    if (!counts) return;
#pragma unroll
    for (int j = 0; j < kSpan; ++j) count += span.z[j] >= least;
  });
  count = counts ? block_sum(count) : -1;
  if (threadIdx.x == 0) sh.view.size = count;
  __syncthreads();
}

// Brings every tile's mass up to date with the kept set, and the maximum of each that has any. It
// may overwrite the candidates.
INLINE void measure() {
  if (!shared().view.measured) measure_tiles(shared().row.plan.needs_final);
}

// Any thread: the mass of its own tiles whose maximum is at least `floor`.
INLINE float own_mass(float floor) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    Summary tile = shared().tiles[own_tile(i)];
    sum += tile.top >= floor ? tile.mass : 0;
  }
  return sum;
}

INLINE float mass_of_tiles(float floor) { return block_sum(own_mass(floor)); }

// The weight of the whole kept set.
NOINLINE double kept_mass() {
  measure();
  return mass_of_tiles(-INF);
}

// `kept_mass` without barriers of its own, for callers that pass one between these two anyway.
INLINE void post_mass() {
  measure();
  float mass = warp_sum(own_mass(-INF));
  if (lane() == 0) shared().masses[warp()] = mass;
}
INLINE float posted_mass() { return sum_of_warps(shared().masses); }
