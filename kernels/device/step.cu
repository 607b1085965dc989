// One decoding step: scan, choose, report and advance, in one launch.

#include "core/result.cuh"
#include "scan/launch.cuh"
#include "select/log_probs.cuh"

constexpr int kUnknownGiven = -2;  // as `Plan::given`: a forced id beyond the vocabulary

// Any thread: the row's forced id, as `Plan::given`.
INLINE int forced_id(const StepArgs& args, long long index) {
  const void* cell = static_cast<const char*>(args.forced) + index * args.forced_stride;
  long long id =
      args.wide_forced ? *static_cast<const long long*>(cell) : *static_cast<const int*>(cell);
  return id < 0 ? -1 : id < args.vocab ? id : kUnknownGiven;
}

KERNEL step(const StepArgs args) {
  Row& row = shared().row;
  RowBlock place(args.blocks);
  auto is_mine = [&] {
    return args.route == kEveryRow || (args.route == kTopKRows) == (row.plan.top_k > 0);
  };
  long long index = place.index;
  Result result = {args.result};
  auto is_foreign = [&] { return row.state.core.live && !is_mine(); };
  const Workspace* workspace = scan_slot(args, place, args.probs, is_mine, [&] {
    prepare_draw();
    if (warp() != kWarps - 2) return;
    if (args.forced && lane() == 0) row.plan.given = forced_id(args, index);
    if (place.block == 0 && !(args.keep_foreign && is_foreign())) result.clear_by_warp(index);
  });
  if (!workspace) return;

  Choice choice = {{0, -1}, false};
  if (shared().scanned & (row.plan.given != kUnknownGiven)) {
    choice = choose(workspace);
  } else if (args.keep_foreign && is_foreign()) {
    return;
  }
  if (args.probs)
    choice = write_probs(choice, args.vocab, static_cast<float*>(args.probs) + index * args.vocab);
  Token taken = {0, choice.token.id};  // with its log-prob
  if (unsigned(taken.id) < unsigned(args.vocab)) {
    taken.id = taken_id(taken.id);
    if (row.plan.logprobs >= 0)
      taken =
          score_choice(choice, workspace, result.top(index), [&] { result.open_reports(index); });
  } else if (shared().scanned & (row.plan.given != kUnknownGiven)) {
    taken = {row.state.core.logprobs >= 0 ? NOT_A_NUMBER : 0, rescue(row)};
  }
  if (taken.id >= 0) {
    // Another warp stores what is known already, while warp 0 finds out whether the request ends.
    advance(taken.id, taken.value, [&](float sum) {
      result.token_id(index) = taken.id, result.log_prob(index) = taken.value;
      result.num_tokens(index) = 1, result.sum(index) = sum;
    });
    if (threadIdx.x == 0) result.finish_reason(index) = row.state.core.finish;
    return;
  }
  if (shared().scanned)
    fail(row.plan.given != kUnknownGiven ? fault_of(workspace->sampled) : kUnknownId);
  if (threadIdx.x == 0) result.put(index, is_foreign() ? Outcome{0, kNone, 0} : row_outcome(row));
}
