// Copies a row through a change of each logit, 16 bytes at a time. Any thread calls these.

#include "scan/scan.cuh"

constexpr int kPerVector = 16 / sizeof(Logit);
union Vector {
  uint4 whole;
  Logit of[kPerVector];
};

INLINE float value_of(Logit x) {
  return to_value(kDtype == kFloat32 ? __float_as_uint(x) : unsigned(x));
}

// The logits from `id` on, as far as they lie from 0 up to `vocab`.
NOINLINE uint4 load_unaligned(const Logit* logits, int vocab, int id) {
  Vector vector = {};
#pragma unroll
  for (int j = 0; j < kPerVector; ++j)
    if (unsigned(id + j) < unsigned(vocab)) vector.of[j] = global(logits)[id + j];
  return vector.whole;
}

NOINLINE void store_part(Logit* logits, int vocab, int id, uint4 whole) {
  Vector vector = {whole};
#pragma unroll
  for (int j = 0; j < kPerVector; ++j)
    if (unsigned(id + j) < unsigned(vocab)) global(logits)[id + j] = vector.of[j];
}

// A block's share of a row: `length` ids from where the output is aligned, which may be before 0.
// The output may be the input.
struct Run {
  static constexpr int kInFlight = 4, kStride = kThreads * kPerVector;
  const Logit* logits;
  Logit* output;
  int first, end, start;
  bool aligned;
  Vector vectors[kInFlight];

  INLINE Run(const Logit* logits, Logit* output, int vocab, int block, int length)
      : logits(logits), output(output) {
    int lead = reinterpret_cast<unsigned long long>(output) % 16 / sizeof(Logit);
    first = block * length - lead, end = min(first + length, vocab);
    start = first + threadIdx.x * kPerVector, aligned = is_aligned(logits - lead);
  }

  INLINE bool is_whole(int id) const { return id >= 0 && id + kPerVector <= end; }

  // Loads the thread's next vectors.
  INLINE void load() {
    bool all_whole = aligned;
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      int id = start + u * kStride;
      if (aligned && is_whole(id)) vectors[u].whole = load_streaming(logits + id);
      all_whole &= is_whole(id) || id >= end;
    }
    if (all_whole) return;
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      int id = start + u * kStride;
      if (!(aligned && is_whole(id))) vectors[u].whole = load_unaligned(logits, max(end, 0), id);
    }
  }

  INLINE void store(int id, uint4 whole) const {
    if (is_whole(id)) {
      *reinterpret_cast<uint4*>(output + id) = whole;
    } else {
      store_part(output, end, id, whole);
    }
  }

  // After `load`: stores each vector once `change(vector, id)` has seen it.
  template <class Change>
  INLINE void copy(Change change) {
    for (; start < end; start += kInFlight * kStride, load()) {
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        int id = start + u * kStride;
        if (id >= end) break;
        change(vectors[u], id);
        store(id, vectors[u].whole);
      }
    }
  }

  INLINE void fill(float value) const {
    Vector vector;
#pragma unroll
    for (int j = 0; j < kPerVector; ++j) vector.of[j] = to_logit(value);
#pragma unroll 4
    for (int id = start; id < end; id += kStride) store(id, vector.whole);
  }
};
