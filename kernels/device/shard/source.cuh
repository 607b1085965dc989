// A vocabulary shard is a row whose tokens outside [first, end) are absent. Its base pointer is
// shifted, so that ids, tiles and the layers' tables are those of the whole row.
//
// See scan/source.cuh. Any thread may call these functions.

#include "core/shared.cuh"
#include "scan/load.cuh"

// It follows `Shared` in the block's shared memory.
struct Shard {
  int first, end;
  bool whole_spans;         // no span is shared with another rank
  float masses[kMaxRanks];  // of each rank's kept tokens
};
static_assert(sizeof(Shard) <= kShardBytes);

INLINE Shard& shard() { return *reinterpret_cast<Shard*>(shared_memory + sizeof(Shared)); }
INLINE bool owns(int id) { return id >= shard().first && id < shard().end; }

namespace shard_of_row {

INLINE int readable_end(int, int id) { return id < shard().first ? 0 : shard().end; }

INLINE bool is_aligned(const Logit* logits) {
  return whole_row::is_aligned(logits) & shard().whole_spans;
}

template <bool kStreaming>
INLINE Packed load_aligned(const Logit* logits, int vocab, int id) {
  return whole_row::load_aligned<kStreaming>(logits, min(vocab, readable_end(vocab, id)), id);
}

// A span that starts before the shard does.
NOINLINE Packed load_head(const Logit* logits, int id) {
  Packed packed;
#pragma unroll
  for (int j = 0; j < kSpan; ++j) {
    unsigned bits = kPerWord == 1 ? kAbsent : kAbsent >> 16;
    if (owns(id + j)) {
      Logit x = global(logits)[id + j];
      bits = kPerWord == 1 ? __float_as_uint(x) : unsigned(x);
    }
    packed.word[j / kPerWord] = j % kPerWord ? packed.word[j / kPerWord] | bits << 16 : bits;
  }
  return packed;
}

INLINE Packed load_span(const Logit* logits, int, int id) {
  return id < shard().first ? load_head(logits, id) : whole_row::load_span(logits, shard().end, id);
}

NOINLINE Batch load_ragged_batch(const Logit* logits, int vocab, BatchIds ids) {
  Batch batch;
#pragma unroll
  for (int u = 0; u < kAhead; ++u) batch.of[u] = load_span(logits, vocab, ids.of[u]);
  return batch;
}

INLINE float load_value(const Logit* logits, int id) {
  return owns(id) ? whole_row::load_value(logits, id) : -INF;
}

}  // namespace shard_of_row
