// The one read of the logits. Several blocks share a row, and reduce each of its tiles to a
// `Summary`. A summary depends on its tile alone, so results do not depend on the batch.

// Which tiles this warp scans: `first`, and every `stride`-th below it. Low ids come last, because
// models put their likely tokens there, and the selection finds them still in the cache.
struct Share {
  int first, stride;

  INLINE Share(int vocab, int block, int blocks)
      : first((vocab - 1) / kTile - (block * kWarps + warp())), stride(blocks * kWarps) {}
  INLINE Ids ids() const {
    Ids ids;
#pragma unroll
    for (int u = 0; u < kDepth; ++u) {
      int tile = first - u * stride;
      ids.of[u] = tile >= 0 ? tile * kTile + lane() * kSpan : kPastEnd;
    }
    return ids;
  }
  // Moves on to the next batch, and tells whether there is one.
  INLINE bool next() { return (first -= kDepth * stride) >= 0; }
};

// One whole warp. The mass is relative to the tile's own maximum; a best id is stored as its bits.
INLINE void summarize(const Span& span, int id, Detail detail, float scale, Summary* summaries) {
  Summary summary = {warp_max(span_max(span)), 0};
  if (detail == kMass) {
    summary.mass = warp_sum(span_sum(weigh(span, Weigher(summary.top, scale))));
  } else if (detail == kBestId) {
    int place = kPastEnd;
#pragma unroll
    for (int j = kSpan - 1; j >= 0; --j) place = span.z[j] == summary.top ? j : place;
    summary.mass = __int_as_float(__reduce_min_sync(kAllLanes, id + place));
  }
  if (lane() == 0 && id < kPastEnd) global(summaries)[unsigned(id) / kTile] = summary;
}

// One whole warp: the scan of a row that no layer edits. `batch` is already loaded.
template <Detail kDetail>
INLINE void scan_plain(const Logit* logits, int vocab, Share share, Batch batch, float scale,
                       Summary* summaries) {
  while (true) {
    Ids ids = share.ids();
#pragma unroll
    for (int u = 0; u < kDepth; ++u)
      summarize(unpack(batch.of[u]), ids.of[u], kDetail, scale, summaries);
    if (!share.next()) return;
    batch = load_batch(logits, vocab, share.ids());
  }
}

// One whole warp: any scan. It summarises the edited logits into `summaries` and the unedited ones
// into `raw`; either may be null.
NOINLINE void scan_edited(const Logit* logits, Share share, Summary* summaries, Summary* raw) {
  const Row& row = shared().row;
  unsigned edits = summaries ? row.active & kEditingLayers : 0;
  do {
    Ids ids = share.ids();
    Batch batch = load_batch(logits, row.vocab, ids);
    Fetched fetched[kDepth];
    fetch_edits(edits, ids, fetched);
    if (raw) {
#pragma unroll
      for (int u = 0; u < kDepth; ++u)
        summarize(unpack(batch.of[u]), ids.of[u], kMass, kUnitScale, raw);
    }
    if (!summaries) continue;
#pragma unroll
    for (int u = 0; u < kDepth; ++u) {
      if (share.first < u * share.stride) break;
      Span span = unpack(batch.of[u]);
      apply_edits(edits, fetched[u], ids.of[u], span);
      summarize(span, ids.of[u], row.plan.detail, row.plan.scale, summaries);
    }
  } while (share.next());
}

// A row's workspace: the summaries of what is sampled from, and of `Row::reference`.
struct Workspace {
  Summary sampled[kMaxTiles], reference[kMaxTiles];
};

// The whole block: scans its share of the planned row. `batch` holds `share.ids()` of the logits:
// callers load it first of all, while the slot's parameters are still on their way.
INLINE void scan(Share share, const Batch& batch, Workspace* workspace) {
  const Row& row = shared().row;
  const Plan& plan = row.plan;
  if (share.first < 0) return;
  if (plan.scores_reference || row.active & kEditingLayers) {
    bool same = row.reference == row.logits;
    Summary* raw = plan.scores_reference ? workspace->reference : nullptr;
    scan_edited(row.logits, share, workspace->sampled, same ? raw : nullptr);
    if (raw && !same) scan_edited(row.reference, share, nullptr, raw);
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
