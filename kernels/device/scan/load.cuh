// Reads the logits of a whole row from global memory. Kernels go through source.cuh.

#include "scan/spans.cuh"

namespace whole_row {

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

INLINE float load_value(const Logit* logits, int id) {
  Logit x = global(logits)[id];
  return to_value(kDtype == kFloat32 ? __float_as_uint(x) : unsigned(x));
}

// Any thread: where a load from `id` on must stop.
INLINE int readable_end(int vocab, int id) { return vocab; }

}  // namespace whole_row
