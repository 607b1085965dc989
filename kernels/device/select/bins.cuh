// Scores to rank tokens by, and their bins in a histogram.

#include "core/shared.cuh"
#include "core/softmax.cuh"

// What to rank by: a token's value, or how close its level lies to `centre`. Ties go to the lower
// id either way.
struct Ranking {
  bool by_distance;
  float centre;

  INLINE float score(float z) const { return by_distance ? -fabsf(level(z) - centre) : z; }
  INLINE float best_score() const { return by_distance ? 0 : shared().view.top; }

  // The scores of a span. By distance, tokens below `floor` get none.
  INLINE Span scores(Span span, float floor) const {
    if (!by_distance) return span;
#pragma unroll
    for (int j = 0; j < kSpan; ++j) span.z[j] = span.z[j] >= floor ? score(span.z[j]) : -INF;
    return span;
  }
};

// Any thread: sorts the scores from `best` down to `worst` into `kBins` bins. The first round of a
// search bins by depth below the best, finely near it. Later rounds split float bit patterns.
struct Binning {
  float best, worst;
  int shift;  // -1 in the first round

  INLINE unsigned by_depth(float score) const {
    float depth = kFromProbs && best > 0
                      ? float(__float_as_int(best) - __float_as_int(fmaxf(score, 0))) * 0x1p-23f
                      : fmaxf(best - score, 0);
    return min((__float_as_uint(depth + 2) - __float_as_uint(2)) >> 14, kBins - 1u);
  }
  // A score below all those that `by_depth` puts before `bin`.
  INLINE float floor_before(unsigned bin) const {
    float depth = __uint_as_float(__float_as_uint(2) + (bin << 14)) - 2;
    if (bin >= kBins) return -INF;
    if (!kFromProbs) return best - depth;
    return __int_as_float(max(__float_as_int(best) - int(depth * 0x1p23f), 0));
  }
  INLINE unsigned by_bits(float score) const {
    return (unsigned(order_key(best)) - unsigned(order_key(score + 0.f))) >> shift;
  }
  INLINE bool covers(float score) const { return (score <= best) & (score >= worst); }

  // The range of scores in one bin, by bisection: lanes 0 to 15 seek one end, the rest the other.
  // One whole warp calls this.
  INLINE Binning range_of(unsigned bin) const {
    unsigned top = order_key(best + 0.f), low = 0, high = top - order_key(worst + 0.f) + 1;
    bin += lane() / 16;
#pragma unroll 1
    while (low < high) {  // `low` ends as the number of bit patterns before the bin
      unsigned middle = low + (high - low) / 2;
      float score = from_order_key(top - middle);
      bool before = (shift < 0 ? by_depth(score) : by_bits(score)) < bin;
      low = before ? middle + 1 : low, high = before ? high : middle;
    }
    unsigned first = shuffle(low, 0), end = shuffle(low, 16);
    return {from_order_key(top - first), from_order_key(top - end + 1), 0};
  }
};
