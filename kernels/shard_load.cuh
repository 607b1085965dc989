// A vocabulary shard is a row whose tokens outside [first, end) are absent. Its base pointer is
// shifted, so that ids, tiles and the layers' tables are those of the whole row.
//
// The functions of load.cuh through which the scan and the views read are replaced here.
// shard_cuda.py has given the originals the prefix `whole_`. Any thread may call them.

// It follows `Shared` in the block's shared memory.
struct Shard {
  int first, end;
  bool whole_spans;          // no span is shared with another rank
  float masses[kMostRanks];  // of each rank's kept tokens
};
static_assert(sizeof(Shard) <= kShardBytes);

INLINE Shard& shard() { return *reinterpret_cast<Shard*>(shared_memory + sizeof(Shared)); }
INLINE bool owns(int id) { return id >= shard().first && id < shard().end; }

// Where a load from `id` on must stop.
INLINE int end_for(int id) { return id < shard().first ? 0 : shard().end; }

INLINE bool is_aligned(const Logit* logits) {
  return whole_is_aligned(logits) & shard().whole_spans;
}

template <bool kStreaming>
INLINE Packed load_aligned(const Logit* logits, int vocab, int id) {
  return whole_load_aligned<kStreaming>(logits, min(vocab, end_for(id)), id);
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
  return id < shard().first ? load_head(logits, id) : whole_load_span(logits, shard().end, id);
}

NOINLINE Batch load_ragged_batch(const Logit* logits, int vocab, BatchIds ids) {
  Batch batch;
#pragma unroll
  for (int u = 0; u < kAhead; ++u) batch.of[u] = load_span(logits, vocab, ids.of[u]);
  return batch;
}

INLINE float load_value(const Logit* logits, int id) {
  return owns(id) ? whole_load_value(logits, id) : -INF;
}
