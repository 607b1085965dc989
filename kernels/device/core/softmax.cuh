// From a token's value to its weight: its probability, relative to that of the best token.

#include "core/row.cuh"

// A token's level is its logit, or the base-2 logarithm of its probability.
INLINE float level(float z) { return kFromProbs ? log2_fast(fmaxf(z, 0)) : z; }
constexpr float kUnitScale = kFromProbs ? 1 : kLog2E;  // `Plan::scale` at temperature 1

// Turns values into unnormalised probabilities. The best token has weight 1, so nothing overflows
// at any temperature.
struct SoftmaxScale {
  float top, top_level, scale;

  INLINE SoftmaxScale(float top, float scale)
      : top(top), top_level(fmaxf(level(top), -kFloatMax)), scale(scale) {}
  INLINE float exponent(float z) const { return (level(z) - top_level) * scale; }
  INLINE float operator()(float z) const { return exp2_fast(exponent(z)); }
  // Given the logarithm of all the weights' sum. It is rounded alike in every kernel, and stays
  // finite for the lowest float, whose exponent does not.
  INLINE float log_prob(float z, float log_mass) const {
    float nats = fmaf(exponent(z), kLn2, -log_mass);
    return nats > -INF ? nats : (level(z) - top_level) * (scale * (kLn2 * (1 - 0x1p-21f)));
  }
  // Below this value not even a double holds a token's weight, so it could never be drawn.
  INLINE float least_drawable() const {
    return kFromProbs ? -kFloatMax : fmaxf(top - __fdividef(kWeightless, scale), -kFloatMax);
  }
  // The inverse: the value that has this weight.
  INLINE float value_at(float weight) const {
    if (!kFromProbs) return top + log2f(weight) / scale;
    return top * (scale == 1 ? weight : exp2f(log2f(weight) / scale));
  }
};
