// One decoding step on a vocabulary shard: a launch that scans, and one more after each exchange.
//
// Take k = 2 on two ranks. Each scans its columns, and posts a summary with its two best tokens:
// (9, 4) and (7, 6). After the all-gather, both merge those to (9, 7) and draw with the same random
// number, so they agree without another word. A large k or a top-p takes further exchanges, which
// cuda/exchanges.py lists. Between launches, a row's `Progress` says which one it waits for.

#include "core/result.cuh"
#include "scan/launch.cuh"
#include "shard/draw.cuh"
#include "shard/log_probs.cuh"

// The whole block.
INLINE void open_shard(const ShardArgs& args, int index) {
  if (warp() == 0) {
    open_slot(args, slot_of(args, index));
    if (lane() == 0) {
      open_inputs(args, index, false);
      shard().first = args.first, shard().end = args.end;
      shard().whole_spans =
          (args.first % kSpan == 0) & ((args.end % kSpan == 0) | (args.end == args.vocab));
    }
  }
  __syncthreads();
}

INLINE Progress& stored_progress(const ShardArgs& args, long long index) {
  return *reinterpret_cast<Progress*>(static_cast<char*>(args.progress) + index * kProgressBytes);
}

// The whole block: scans its share of the shard; the last block to finish writes the summary. Other
// ranks' tiles keep the summaries with which they began, which say that they are empty.
INLINE void begin_row(const ShardArgs& args, RowBlock place, Progress& progress) {
  Workspace* workspace = static_cast<Workspace*>(args.workspace) + place.index;
  bool running = shared().row.running();
  if (running && args.first < args.end) {
    ScanRange range(args.end, place.block, args.blocks, args.first);
    const Logit* logits = shared().row.logits;
    // Not `begin_scan`, whose prefetches do not keep within the shard.
    scan(range, load_batch(logits, is_aligned(logits) ? args.vocab : 0, range.id), workspace);
  }
  if (!scanned_last(static_cast<unsigned*>(args.counters) + place.index, args.blocks)) return;
  if (running) post_summary(workspace, summaries(args, place.index), progress);
  progress.awaits = running ? kSummaries : kCommit;
  if (threadIdx.x == 0) stored_progress(args, place.index) = progress;
}

// The whole block: writes the row's message for the exchange that it awaits.
INLINE void post(const ShardArgs& args, const Workspace* workspace, Progress& progress) {
  long long start = blockIdx.x * (long long)kRadix;
  if (progress.awaits == kPicks) {
    ShardPick pick = pick_token(args, workspace, progress);
    if (shared().row.plan.logprobs >= 0)
      post_report(workspace, progress, pick, picks(args).my_tokens());
    if (threadIdx.x == 0) picks(args).mine() = pick;
    return;
  }
  open_shard_view(workspace, progress.top);
  if (progress.awaits == kCounts) {
    post_counts(progress, static_cast<unsigned*>(args.counts) + start);
  } else if (progress.awaits == kMasses) {
    post_masses(progress, args.rank, static_cast<Fixed*>(args.masses) + start);
  } else {
    post_kept_mass(kept_masses(args), progress);
  }
}

// The whole block: advances the slot and writes the row's result.
INLINE void commit(const ShardArgs& args, const Progress& progress) {
  const Row& row = shared().row;
  Result result = {args.result};
  Token token = progress.awaits == kPicks ? read_picks(args) : progress.token;
  bool running = row.running(), drew = running && token.id >= 0 && token.id < args.vocab;
  if (warp() == kWarps - 1) result.clear_by_warp(blockIdx.x);
  float log_prob = 0;
  if (drew && row.plan.logprobs >= 0) {
    __syncthreads();
    log_prob = read_reports(args, progress, token, result.top(blockIdx.x));
  }
  if (drew) advance(token.id, log_prob);
  if (running && !drew) fail(progress.top != progress.top ? kNanLogits : kNoTokenLeft);
  if (threadIdx.x == 0) result.put(blockIdx.x, row_outcome(row), drew, log_prob);
}

// The whole block: reads the exchange that has ended, and prepares the next one.
INLINE void continue_row(const ShardArgs& args, Progress& progress) {
  bool reads = progress.awaits == args.ended;
  const Workspace* workspace = static_cast<const Workspace*>(args.workspace) + blockIdx.x;
  if (reads && args.ended == kSummaries) read_summaries(args, workspace, progress);
  if (reads && (progress.awaits == kCounts || args.ended == kMasses)) read_round(args, progress);
  if (reads && args.ended == kKeptMasses) progress.awaits = kPicks;
  if (args.next == kCommit) return commit(args, progress);
  if (progress.awaits == args.next) post(args, workspace, progress);
  if (threadIdx.x == 0) stored_progress(args, blockIdx.x) = progress;
}

// One kernel for both, since each kernel compiles its own copy of the selection.
KERNEL shard_step(const ShardArgs args) {
  bool begins = args.next == kSummaries;
  RowBlock place(begins ? args.blocks : 1);
  await_predecessor();
  Progress progress = {kSummaries, kCertain, 0, {0, -1}};
  if (!begins) progress = stored_progress(args, place.index);
  if (progress.awaits != args.ended && progress.awaits != args.next && args.next != kCommit) return;
  open_shard(args, place.index);
  if (begins) return begin_row(args, place, progress);
  continue_row(args, progress);
}
