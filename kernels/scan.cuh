// The one read of the logits. Several blocks share a row, and reduce each of its tiles to a
// `Summary`. A summary depends on its tile alone, so results do not depend on the batch.

// The spans that a lane scans: the one at `id`, and every `stride` ids below it. Low ids come last,
// because models put their likely tokens there, and the selection finds them still in the cache.
struct Share {
  int id, stride;

  INLINE Share(int vocab, int block, int blocks)
      : id(((vocab - 1) / kTile - (block * kWarps + warp())) * kTile + lane() * kSpan),
        stride(blocks * kWarps * kTile) {}
};

// Any thread: the batch, if the row is aligned.
INLINE Batch load_batch(const Logit* logits, int vocab, Share share) {
  Batch batch;
#pragma unroll
  for (int u = 0; u < kAhead; ++u)
    batch.of[u] = load_aligned<true>(logits, vocab, share.id - u * share.stride);
  return batch;
}

// One whole warp: asks for the batch after the next, which keeps the memory busy while it computes.
INLINE void prefetch_batch(const Logit* logits, Share share) {
#if SCAN_PREFETCH
  int id = share.id - (kAhead + lane() % kAhead) * share.stride;
  if (id >= 0) prefetch_l2(logits + id);
#endif
}

// Any thread: what to pass to `scan`. Kernels call this first of all, so that the logits travel
// while the slot's parameters do.
INLINE Batch begin_scan(const Logit* logits, int vocab, Share share) {
  return load_batch(logits, is_aligned(logits) ? vocab : 0, share);
}

// One whole warp: records a tile, and returns its maximum. The mass is relative to that maximum; a
// best id is stored as its bits.
INLINE float summarize(const Span& span, int id, Detail detail, float scale, Summary* summaries) {
  Summary summary = {warp_max(span_max(span)), 0};
  if (detail == kMass) {
    summary.mass = warp_sum(span_sum(weigh(span, Weigher(summary.top, scale))));
  } else if (detail == kBestId) {
    int place = kTile;
#pragma unroll
    for (int j = kSpan - 1; j >= 0; --j) place = span.z[j] == summary.top ? j : place;
    summary.mass = __int_as_float(__reduce_min_sync(kAllLanes, id + place));
  }
  if (lane() == 0 && id >= 0) global(summaries)[unsigned(id) / kTile] = summary;
  return summary.top;
}

// One whole warp: the scan of an aligned row that no layer edits.
template <Detail kDetail>
INLINE void scan_plain(const Logit* logits, int vocab, Share share, Batch batch, float scale,
                       Summary* summaries) {
  trim(batch.of[0], vocab - share.id);
  while (true) {
    prefetch_batch(logits, share);
#pragma unroll
    for (int u = 0; u < kAhead; ++u) {
      int id = share.id - u * share.stride;
      if ((u == 1 || u == 2) && id < 0) return;
      summarize(unpack(batch.of[u]), id, kDetail, scale, summaries);
    }
    if ((share.id -= kAhead * share.stride) < 0) return;
    batch = load_batch(logits, vocab, share);
  }
}

// One whole warp: summarises a batch of an aligned row under its masks alone, and unedited into
// `raw` unless that is null. Returns a bit for each tile whose summary an edit may change: an edit
// that only lowers logits cannot change a maximum that lies in another span.
INLINE unsigned scan_masked(const Logit* logits, Share share, unsigned edits, Detail detail,
                            float scale, Summary* summaries, Summary* raw) {
  int vocab = shared().row.vocab, ids[kAhead];
  Batch batch = load_batch(logits, vocab, share);
  prefetch_batch(logits, share);
#pragma unroll
  for (int u = 0; u < kAhead; ++u) ids[u] = max(share.id - u * share.stride, 0);
  Reaches reach = reach_of(edits, ids);
  unsigned banned = edits & kMaskLayers ? banned_in(edits, ids) : 0;
  unsigned stale =
      __reduce_or_sync(kAllLanes, reach.changed | (detail == kMass ? reach.lowered : 0));
  unsigned at_top = 0;
  trim(batch.of[0], vocab - share.id);
  if (raw) {
#pragma unroll
    for (int u = 0; u < kAhead; ++u) {
      int id = share.id - u * share.stride;
      if (u == 1 && id < 0) break;
      summarize(unpack(batch.of[u]), id, kMass, kUnitScale, raw);
    }
  }
#pragma unroll
  for (int u = 0; u < kAhead; ++u) {
    int id = share.id - u * share.stride;
    if (id < 0 || stale >> u & 1) continue;
    Span span = unpack(batch.of[u]);
    apply_mask(span, banned >> 8 * u);
    at_top |= (span_max(span) == summarize(span, id, detail, scale, summaries)) << u;
  }
  return stale | __reduce_or_sync(kAllLanes, at_top & reach.lowered);
}

// One whole warp: any scan. If the row is aligned, it can also fill `raw`, as `scan_masked` does.
NOINLINE void scan_general(const Logit* logits, Share share, unsigned edits, Detail detail,
                           float scale, Summary* summaries, Summary* raw) {
  int vocab = shared().row.vocab;
  for (; share.id >= 0; share.id -= kAhead * share.stride) {
    unsigned stale = (1 << kAhead) - 1;
    if (is_aligned(logits))
      stale = scan_masked(logits, share, edits, detail, scale, summaries, raw);
#pragma unroll 1
    for (unsigned left = stale & (stale - 1); left; left &= left - 1) {
      int id = share.id - (__ffs(left) - 1) * share.stride;
      if (id >= 0) prefetch_tile(logits, vocab, edits, id);
    }
#pragma unroll 1
    for (; stale; stale &= stale - 1) {
      int id = share.id - (__ffs(stale) - 1) * share.stride;
      if (id >= 0) summarize(edited_span(logits, edits, id), id, detail, scale, summaries);
    }
  }
}

// A row's workspace: the summaries of what is sampled from, and of `Row::reference`.
struct Workspace {
  Summary sampled[kMaxTiles], reference[kMaxTiles];
};

// The whole block: scans its share of the planned row.
INLINE void scan(Share share, const Batch& batch, Workspace* workspace) {
  const Row& row = shared().row;
  const Plan& plan = row.plan;
  const Logit* logits = row.logits;
  unsigned edits = row.active & kEditingLayers;
  Detail detail = plan.detail;
  int vocab = row.vocab;
  float scale = plan.scale;
  if (share.id < 0) return;
  if (plan.scores_reference | (edits != 0) | !is_aligned(logits)) {
    bool together = row.reference == logits && is_aligned(logits);
    Summary* raw = plan.scores_reference ? workspace->reference : nullptr;
    scan_general(logits, share, edits, detail, scale, workspace->sampled, together ? raw : nullptr);
    if (raw && !together) scan_general(row.reference, share, 0, kMass, kUnitScale, raw, nullptr);
  } else if (detail == kMass) {
    scan_plain<kMass>(logits, vocab, share, batch, scale, workspace->sampled);
  } else if (detail == kBestId) {
    scan_plain<kBestId>(logits, vocab, share, batch, 0, workspace->sampled);
  } else {
    scan_plain<kNothing>(logits, vocab, share, batch, 0, workspace->sampled);
  }
}

// The whole block: whether it is the last of its row's blocks to finish scanning. That block goes
// on to select. No block ever waits for another.
INLINE bool scanned_last(unsigned* counter, int blocks) {
  __syncthreads();
  if (blocks == 1) return true;
  if (threadIdx.x == 0) shared().last_block = arrive_last(counter, blocks);
  __syncthreads();
  return shared().last_block;
}
