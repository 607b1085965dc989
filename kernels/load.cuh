// Reading logits. Tiles are fixed by token id, so a row's address never affects a result.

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

INLINE bool is_aligned(const Logit* logits) {
  return reinterpret_cast<unsigned long long>(logits) % 16 == 0;
}

// Any thread: a span of a row that is aligned to 16 bytes. If the vocabulary ends inside it, the
// caller must `trim` it.
template <bool kStreaming>
INLINE Packed load_aligned(const Logit* logits, int vocab, int id) {
  Packed packed;
#pragma unroll
  for (int w = 0; w < kSpanWords; w += 4) {
    uint4 v = {kAbsent, kAbsent, kAbsent, kAbsent};
    const uint4* address = reinterpret_cast<const uint4*>(global(logits) + id) + w / 4;
    if (unsigned(id + w * kPerWord) < unsigned(vocab))
      v = kStreaming ? load_streaming(address) : *address;
    unsigned* word = packed.word + w;
    word[0] = v.x, word[1] = v.y, word[2] = v.z, word[3] = v.w;
  }
  return packed;
}

// Any thread: makes all but the first `left` tokens of a span absent.
INLINE void trim(Packed& packed, int left) {
  if (left >= kSpan) return;
#pragma unroll
  for (int w = 0; w < kSpanWords; ++w) {
    unsigned valid = left >= (w + 1) * kPerWord ? ~0u : left > w * kPerWord ? 0xffffu : 0;
    packed.word[w] = (packed.word[w] & valid) | (kAbsent & ~valid);
  }
}

// Any thread: spans at any alignment, or cut short by the end of the vocabulary. It reads aligned
// pairs of words, each of which holds at least one logit of the row, and shifts them into place.
template <int N>
INLINE void load_shifted(const Logit* logits, int vocab, const int* ids, Packed* spans) {
  unsigned bytes = reinterpret_cast<unsigned long long>(logits) % 8;
  int lead = bytes / sizeof(Logit);
  unsigned loaded[N][kSpanWords + 2];
#pragma unroll
  for (int u = 0; u < N; ++u) {
    const uint2* pairs = reinterpret_cast<const uint2*>(global(logits) + ids[u] - lead);
    int reach = min(vocab - ids[u], kSpan) + lead;
#pragma unroll
    for (int w = 0; w <= kSpanWords; w += 2) {
      uint2 pair = w * kPerWord < reach ? pairs[w / 2] : uint2{0, 0};
      loaded[u][w] = pair.x, loaded[u][w + 1] = pair.y;
    }
  }
#pragma unroll
  for (int u = 0; u < N; ++u) {
    unsigned* word = loaded[u];
#pragma unroll
    for (int w = 0; w <= kSpanWords; ++w) word[w] = bytes >= 4 ? word[w + 1] : word[w];
#pragma unroll
    for (int w = 0; w < kSpanWords; ++w)
      spans[u].word[w] = kPerWord == 1 ? word[w] : __funnelshift_r(word[w], word[w + 1], 8 * bytes);
    trim(spans[u], vocab - ids[u]);
  }
}

NOINLINE Packed load_ragged(const Logit* logits, int vocab, int id) {
  Packed packed;
  load_shifted<1>(logits, vocab, &id, &packed);
  return packed;
}

// The first ids of a batch's spans.
struct BatchIds {
  int of[kAhead];
};

NOINLINE Batch load_ragged_batch(const Logit* logits, int vocab, BatchIds ids) {
  Batch batch;
  load_shifted<kAhead>(logits, vocab, ids.of, batch.of);
  return batch;
}

// Any thread: any span.
INLINE Packed load_span(const Logit* logits, int vocab, int id) {
  if (is_aligned(logits) && id + kSpan <= vocab) return load_aligned<false>(logits, kIntMax, id);
  return load_ragged(logits, vocab, id);
}

// The value of one stored element. Probabilities are ranked as they are, but 0 becomes -inf so
// that "out" looks the same as for logits, and a negative one becomes a NaN.
INLINE float to_value(unsigned bits) {
  float x = kDtype == kFloat32   ? __uint_as_float(bits)
            : kDtype == kFloat16 ? half_to_float(bits)
                                 : __uint_as_float(bits << 16);
  if (kFromProbs) return x > 0 ? x : x == 0 ? -INF : __int_as_float(kIntMax);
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

INLINE float load_value(const Logit* logits, int id) {
  Logit x = global(logits)[id];
  return to_value(kDtype == kFloat32 ? __float_as_uint(x) : unsigned(x));
}

INLINE Logit to_logit(float x) {
  if constexpr (kDtype == kFloat32) return x;
  return kDtype == kFloat16 ? float_to_half(x) : float_to_bfloat(x);
}

// The repetition penalty of a token that has been seen.
INLINE float repeat_penalty(float z, float penalty) {
  return z < 0 ? __fmul_rn(z, penalty) : __fdiv_rn(z, penalty);
}

// A token's level is its logit, or the base-2 logarithm of its probability.
INLINE float level(float z) { return kFromProbs ? log2_fast(fmaxf(z, 0)) : z; }
constexpr float kUnitScale = kFromProbs ? 1 : kLog2E;  // `Plan::scale` at temperature 1

// Turns values into unnormalised probabilities. The best token has weight 1, so nothing overflows
// at any temperature.
struct Weigher {
  float top, top_level, scale;

  INLINE Weigher(float top, float scale)
      : top(top), top_level(fmaxf(level(top), -kFloatMax)), scale(scale) {}
  INLINE float exponent(float z) const { return (level(z) - top_level) * scale; }
  INLINE float operator()(float z) const { return exp2_fast(exponent(z)); }
  // The inverse: the value that has this weight.
  INLINE float value_at(float weight) const {
    if (!kFromProbs) return top + log2f(weight) / scale;
    return top * (scale == 1 ? weight : exp2f(log2f(weight) / scale));
  }
};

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

INLINE Span weigh(const Span& values, const Weigher& weigher) {
  Span weights;
#pragma unroll
  for (int j = 0; j < kSpan; ++j) weights.z[j] = weigher(values.z[j]);
  return weights;
}
