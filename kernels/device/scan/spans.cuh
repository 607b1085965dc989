// Logits as they are stored and as floats. Tiles are fixed by token id, so a row's address never
// affects a result.

#include "core/softmax.cuh"

constexpr int kSpanWords = kSpan * sizeof(Logit) / 4;
constexpr int kPerWord = kSpan / kSpanWords;

// A word of tokens that cannot be drawn, which stands for all ids from the vocabulary size on.
constexpr unsigned kAbsent = kFromProbs           ? 0
                             : kDtype == kFloat32 ? 0xff800000u
                             : kDtype == kFloat16 ? 0xfc00fc00u
                                                  : 0xff80ff80u;

struct Packed {
  unsigned word[kSpanWords];
};

// One lane's spans of the tiles that its warp has in flight.
constexpr int kAhead = 16 / kSpanWords;
struct Batch {
  Packed of[kAhead];
};

// Any thread: makes all but the first `left` tokens of a span absent.
INLINE void trim(Packed& packed, int left) {
  if (left >= kSpan) return;
#pragma unroll
  for (int w = 0; w < kSpanWords; ++w) {
    unsigned valid = left >= (w + 1) * kPerWord ? ~0u : left > w * kPerWord ? 0xffffu : 0;
    packed.word[w] = (packed.word[w] & valid) | (kAbsent & ~valid);
  }
}

// The first ids of a batch's spans.
struct BatchIds {
  int of[kAhead];
};

// The value of one stored element. Probabilities are ranked as they are, but 0 becomes -inf so
// that "out" looks the same as for logits, and a negative one becomes a NaN.
INLINE float to_value(unsigned bits) {
  float x = kDtype == kFloat32   ? __uint_as_float(bits)
            : kDtype == kFloat16 ? half_to_float(bits)
                                 : __uint_as_float(bits << 16);
  if (kFromProbs) return x > 0 ? x : x == 0 ? -INF : NOT_A_NUMBER;
  return x;
}

INLINE Span unpack(const Packed& packed) {
  Span span;
#pragma unroll
  for (int j = 0; j < kSpan; ++j)
    span.z[j] = to_value(kSpanWords == kSpan ? packed.word[j % kSpanWords]
                                             : packed.word[j / 2] >> j % 2 * 16);
  return span;
}

INLINE Logit to_logit(float x) {
  if constexpr (kDtype == kFloat32) return x;
  return kDtype == kFloat16 ? float_to_half(x) : float_to_bfloat(x);
}

// The span's maximum, or a NaN if it holds one.
INLINE float span_max(const Span& s) {
  return max_nan(max_nan(max_nan(s.z[0], s.z[1]), max_nan(s.z[2], s.z[3])),
                 max_nan(max_nan(s.z[4], s.z[5]), max_nan(s.z[6], s.z[7])));
}

// The same, of a span as it is stored.
INLINE float packed_max(const Packed& packed) {
  if (kFromProbs || kPerWord == 1) return span_max(unpack(packed));
  const unsigned* word = packed.word;
  unsigned pair = max_nan_pairs(max_nan_pairs(word[0], word[1]), max_nan_pairs(word[2], word[3]));
  return max_nan(to_value(pair), to_value(pair >> 16));
}

// Element j of a span, where j is not a constant.
INLINE float element(const Span& span, int j) {
  float z = span.z[0];
#pragma unroll
  for (int i = 1; i < kSpan; ++i) z = i == j ? span.z[i] : z;
  return z;
}

INLINE float span_sum(const Span& s) {
  return ((s.z[0] + s.z[1]) + (s.z[2] + s.z[3])) + ((s.z[4] + s.z[5]) + (s.z[6] + s.z[7]));
}

INLINE Span weigh(const Span& values, const SoftmaxScale& softmax) {
  Span weights;
#pragma unroll
  for (int j = 0; j < kSpan; ++j) weights.z[j] = softmax(values.z[j]);
  return weights;
}
