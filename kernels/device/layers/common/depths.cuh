// Sums over the kept tokens of how far each lies below the best, for the filters that need the
// entropy or the standard deviation. One pass serves both, to keep the code small.

#include "select/tally.cuh"

// Any thread: -log2 of a token's weight, up to where weights end.
INLINE float depth_of(const SoftmaxScale& softmax, float z) {
  return fminf(-softmax.exponent(z), 128);
}

struct Depths {
  double total, mean, mean_square;

  // In nats, if they are weighted.
  INLINE float entropy() const { return fmaxf(logf(total) + float(mean) * kLn2, 0); }
};

// The whole block. If `weighted`, a token counts as much as it weighs, and its depth is -log2 of
// that weight, so the entropy in bits is log2(total) + mean. Otherwise every token counts once, and
// its depth is the difference of the values: a double, since a model may stand for "never" with a
// finite logit whose square no float holds.
NOINLINE Depths measure_depths(bool weighted) {
  SoftmaxScale softmax = view_softmax();
  double total = 0, sum = 0, squares = 0;
  bool listed = weighted && shortlist_is_whole();
  if (listed) {
    visit_shortlist([&](Token token, float) {
      float depth = depth_of(softmax, token.value), weight = exp2_fast(-depth);
      total += fixed_term(weight), sum += fixed_term(weight * depth);
      squares += fixed_term(weight * depth * depth);
    });
  }
  float floor = weighted ? softmax.least_drawable() : -INF;
  int tiles = listed ? 0 : queue_tiles(floor);
  auto add_weighted = [&](const Span& span, int) {
    float span_total = 0, span_sum = 0, span_squares = 0;
#pragma unroll
    for (int j = 0; j < kSpan; ++j) {
      float depth = depth_of(softmax, span.z[j]), weight = exp2_fast(-depth);
      float product = __fmul_rn(weight, depth);
      span_total += weight, span_sum += product, span_squares = fmaf(product, depth, span_squares);
    }
    total += span_total, sum += span_sum, squares += span_squares;
  };
  if (weighted & shared().view.direct & !shared().view.narrowed) {
    visit_stored(tiles, add_weighted);
  } else {
    visit_queued(0, tiles, [&](const Span& span, int id) {
      if (weighted) return add_weighted(span, id);
      float count = 0;
#pragma unroll
      for (int j = 0; j < kSpan; ++j) {
        bool kept = span.z[j] > -INF;
        double depth = double(softmax.top) - (kept ? span.z[j] : softmax.top);
        count += kept, sum += depth, squares += depth * depth;
      }
      total += count;
    });
  }
  total = block_total(total);
  return {total, block_total(sum) / total, block_total(squares) / total};
}
