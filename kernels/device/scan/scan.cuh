// The one read of the logits. It reduces each tile of 256 tokens to a summary: its maximum and, if
// the draw will need it, the sum of its weights. The selection works from those, and reads again
// only the few tiles that can matter.
//
// A row of 151,936 bfloat16 logits is 304 KB, and its 594 summaries are 5 KB. Alone in its batch,
// it is shared among many blocks, so that it is read at the speed of many multiprocessors; in a
// large batch one or two take it. Each block counts itself out, and the last one goes on to select.

#include "scan/summarize.cuh"

// Which row a block works on, and its place among that row's blocks.
struct RowBlock {
  int index, block;

  INLINE explicit RowBlock(int blocks) : index(blockIdx.x / blocks), block(blockIdx.x % blocks) {}
};

// The batches that a lane scans: the one at `id`, and every `stride` ids below it down to `low`.
// Low ids come last, because models put their likely tokens there, and the selection finds them
// still in the cache.
struct ScanRange {
  int id, stride, low;

  INLINE ScanRange(int vocab, int block, int blocks, int low = 0)
      : id(((vocab - 1) / kBatchIds - (warp() * blocks + block)) * kBatchIds +
           lane() / kGroup * kTile + lane() % kGroup * kSpan),
        stride(blocks * kWarps * kBatchIds),
        low(low & -kBatchIds) {}
};

// Any thread: what to pass to `scan`. Kernels call this first of all, so that the logits travel
// while the slot's parameters do. Those of a row that is not aligned wait in the cache.
INLINE Batch begin_scan(const Logit* logits, int vocab, ScanRange range) {
  Batch batch = load_batch(logits, is_aligned(logits) ? vocab : 0, range.id);
  if (!is_aligned(logits) && range.id >= range.low) {
#pragma unroll
    for (int u = 0; u < kAhead; ++u) prefetch(logits + min(range.id + u * kStep, vocab - 1));
  }
  return batch;
}

// One whole warp: `scan_range` for an aligned row without edits.
template <bool kLoadsAhead, class Visit>
INLINE void scan_unedited(const Logit* logits, ScanRange range, Batch batch, Detail detail,
                          float scale, Summary* summaries, Summary* raw, Visit visit) {
#pragma unroll 1
  for (int id = range.id;; id -= range.stride) {
    bool more = id - range.stride >= range.low;
    auto load_next = [&] {
      return load_batch(logits, kIntMax, batch_ids(id - range.stride).of[0]);
    };
    Batch next;
    if (kLoadsAhead && more) next = load_next();
#pragma unroll
    for (int u = 0; u < kAhead; ++u) visit(batch.of[u], id + u * kStep);
    Maxima maxima = maxima_of(batch);
    Summary summary = summarize_batch(batch, maxima, id, detail, scale, summaries);
    if (raw) {
      if (detail == kMass && scale == kUnitScale) {
        record(summary, id, raw);
      } else {
        summarize_batch(batch, maxima, id, kMass, kUnitScale, raw);
      }
    }
    if (!more) return;
    batch = kLoadsAhead ? next : load_next();
  }
}

// One whole warp: summarises its share of a row after `edits` into `summaries`, and as it is stored
// into `raw` unless that is null. Every lane also calls `visit(span, id)` on its stored spans.
//
// Edits leave work for the caller to share out, as `scan` does: spans without which some
// maxima or masses are too low, and stale tiles in `Shared::tile_queue`. Those are queued
// where they are few, or crowd in the warp's last batch as likely tokens do, and one warp would
// hold up its block. `complete_plan` has cleared both counts.
//
// `kLoadsAhead` loads a batch while the one before is summarised. Kernels that can also edit have
// too few registers for that.
template <bool kLoadsAhead = false, class Visit = Idle>
INLINE void scan_range(const Logit* logits, ScanRange range, Batch batch, LayerBits edits,
                       Detail detail, float scale, Summary* summaries, Summary* raw,
                       Visit visit = {}) {
  int vocab = shared().row.vocab, id = range.id;
  bool aligned = is_aligned(logits);
  if (id < range.low) return;
  if (!aligned) {
    batch = load_ragged_batch(logits, vocab, batch_ids(id));
  } else if (vocab % kSpan) {
#pragma unroll
    for (int u = 0; u < kAhead; ++u) trim(batch.of[u], vocab - id - u * kStep);
  }
  if (aligned & !edits)
    return scan_unedited<kLoadsAhead>(logits, range, batch, detail, scale, summaries, raw, visit);
#pragma unroll 1
  while (true) {
    BatchIds spans = batch_ids(id);
    const auto& ids = spans.of;
    Reach reach = {};
    if (edits & ~kMaskLayers) reach = reach_of(edits & ~kDenseLayers, ids);
    unsigned banned = edits & kMaskLayers ? banned_in(edits, ids) : 0;
#pragma unroll
    for (int u = 0; u < kAhead; ++u) visit(batch.of[u], ids[u]);
    Maxima maxima;
    if (raw || !(edits & (kDenseLayers | kMaskLayers))) maxima = maxima_of(batch);
    if (raw) summarize_batch(batch, maxima, id, kMass, kUnitScale, raw);
    bool stale = summarize_quickly(logits, batch, maxima, spans, edits, reach, banned, detail,
                                   scale, summaries);
    if (unsigned lanes = ballot(stale)) {
      bool later = detail != kMass || id - range.stride < range.low;
      if (in_group(lanes)) {
        prefetch_edits(edits, ids);
#pragma unroll
        for (int u = 0; u < kAhead; ++u) prefetch(logits + min(ids[u], vocab - 1));
        if (later && lane() % kGroup == 0)
          shared().tile_queue[reserve(shared().queued_tiles, 1)] = id / kTile;
      }
      sync_warp();  // orders this batch's summaries before their replacements
#pragma unroll 1
      for (int tile = (id & -kBatchIds) / kTile; lanes && !later; lanes >>= kGroup, ++tile)
        if (lanes & kFirstGroup) summarize_edited(logits, edits, tile, detail, scale, summaries);
    }
    if ((id -= range.stride) < range.low) return;
    spans = batch_ids(id);
    batch = aligned ? load_batch(logits, kIntMax, ids[0]) : load_ragged_batch(logits, vocab, spans);
  }
}

// A row's workspace: the summaries of what is sampled from, and of `Row::reference`.
struct Workspace {
  Summary sampled[kMaxTiles], reference[kMaxTiles];
};

// One whole warp: summarises its share of a reference that is not the row's logits.
NOINLINE void scan_reference(ScanRange range, Summary* summaries) {
  const Row& row = shared().row;
#pragma unroll 1
  for (int id = range.id; id >= range.low; id -= range.stride)
#pragma unroll 1
    for (int u = 0; u < kAhead; ++u)
      summarize_edited(row.reference, 0, (id & -kBatchIds) / kTile + u, kMass, kUnitScale,
                       summaries);
}

// The whole block: scans its share of the planned row.
INLINE void scan(ScanRange range, const Batch& batch, Workspace* workspace) {
  const Row& row = shared().row;
  const Plan& plan = row.plan;
  bool raw = plan.scores_reference, apart = row.reference != row.logits;
  LayerBits edits = row.active & kEditingLayers;
  Shared& sh = shared();
  scan_range(row.logits, range, batch, edits, plan.detail, plan.scale, workspace->sampled,
             raw & !apart ? workspace->reference : nullptr);
  if (raw & apart) scan_reference(range, workspace->reference);
  if (!(edits & ~kMaskLayers)) return;
  __syncthreads();
  if (plan.detail == kMass) {
    constexpr int kEach = 32 / kSetAside;  // the first warps have the stale tiles
#pragma unroll 1
    for (int i = (kWarps - 1 - warp()) * kEach; i < sh.queued_spans; i += kWarps * kEach)
      add_set_aside(row.logits, edits, i, plan.scale, workspace->sampled);
  } else {
#pragma unroll 1
    for (int i = threadIdx.x; i < min(sh.queued_spans, kMaxQueuedSpans); i += kThreads)
      raise_by_span(row.logits, edits, sh.gathering.spans[i], workspace->sampled);
  }
#pragma unroll 1
  for (int i = warp(); i < sh.queued_tiles; i += kWarps)
    summarize_edited(row.logits, edits, sh.tile_queue[i], plan.detail, plan.scale,
                     workspace->sampled);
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
