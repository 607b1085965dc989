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

// The next `kAhead` spans of a share.
struct Batch {
  Packed of[kAhead];
};

// Any thread: the batch, if the row is aligned.
INLINE Batch load_batch(const Logit* logits, int vocab, Share share) {
  Batch batch;
#pragma unroll
  for (int u = 0; u < kAhead; ++u)
    batch.of[u] = load_aligned<true>(logits, vocab, share.id - u * share.stride);
  return batch;
}

// Any thread: what to pass to `scan`. Kernels call this first of all, so that the logits travel
// while the slot's parameters do.
INLINE Batch begin_scan(const Logit* logits, int vocab, Share share) {
  return load_batch(logits, is_aligned(logits) ? vocab : 0, share);
}

// One whole warp. The mass is relative to the tile's own maximum; a best id is stored as its bits.
INLINE void summarize(const Span& span, int id, Detail detail, float scale, Summary* summaries) {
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
}

// One whole warp: the scan of an aligned row that no layer edits.
template <Detail kDetail>
INLINE void scan_plain(const Logit* logits, int vocab, Share share, Batch batch, float scale,
                       Summary* summaries) {
  trim(batch.of[0], vocab - share.id);
  while (true) {
#pragma unroll
    for (int u = 0; u < kAhead; ++u)
      summarize(unpack(batch.of[u]), share.id - u * share.stride, kDetail, scale, summaries);
    if ((share.id -= kAhead * share.stride) < 0) return;
    batch = load_batch(logits, vocab, share);
  }
}

// One whole warp: any scan. It summarises the edited logits into `summaries` and the unedited ones
// into `raw`; either may be null.
NOINLINE void scan_general(const Logit* logits, Share share, Summary* summaries, Summary* raw) {
  const Row& row = shared().row;
  unsigned edits = summaries ? row.active & kEditingLayers : 0;
  int vocab = row.vocab, ahead = share.id;
  Detail detail = row.plan.detail;
  float scale = row.plan.scale;
#pragma unroll 1
  for (int id = share.id; id >= 0; id -= share.stride) {
#pragma unroll 1
    for (; ahead >= max(id - kAhead * share.stride, 0); ahead -= share.stride)
      prefetch_tile(logits, vocab, edits, ahead);
    Span span = unpack(load_span(logits, vocab, id));
    if (raw) summarize(span, id, kMass, kUnitScale, raw);
    if (edits) span = apply_edits(span, edits, id);
    if (summaries) summarize(span, id, detail, scale, summaries);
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
  if (share.id < 0) return;
  if (plan.scores_reference || row.active & kEditingLayers || !is_aligned(row.logits)) {
    bool same = row.reference == row.logits;
    Summary* raw = plan.scores_reference ? workspace->reference : nullptr;
    scan_general(row.logits, share, workspace->sampled, same ? raw : nullptr);
    if (raw && !same) scan_general(row.reference, share, nullptr, raw);
  } else if (plan.detail == kMass) {
    scan_plain<kMass>(row.logits, row.vocab, share, batch, plan.scale, workspace->sampled);
  } else if (plan.detail == kBestId) {
    scan_plain<kBestId>(row.logits, row.vocab, share, batch, 0, workspace->sampled);
  } else {
    scan_plain<kNothing>(row.logits, row.vocab, share, batch, 0, workspace->sampled);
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
