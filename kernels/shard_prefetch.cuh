// Replaces the function of edits.cuh, as shard_load.cuh does those of load.cuh.
INLINE void prefetch_tile(const Logit* logits, int, unsigned edits, int id) {
  whole_prefetch_tile(logits, end_for(id), edits, id);
}
