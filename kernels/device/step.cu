// One decoding step: scan, choose, report and advance, in one launch.

#include "core/result.cuh"
#include "scan/launch.cuh"
#include "select/log_probs.cuh"

KERNEL step(const StepArgs args) {
  const Row& row = shared().row;
  RowBlock place(args.blocks);
  auto is_mine = [&] {
    return args.route == kEveryRow || (args.route == kTopKRows) == (row.plan.top_k > 0);
  };
  long long index = place.index;
  Result result = {args.result};
  auto is_foreign = [&] { return row.state.core.live && !is_mine(); };
  const Workspace* workspace = scan_slot(args, place, args.probs, is_mine, [&] {
    prepare_draw();
    if (warp() == kWarps - 2 && place.block == 0 && !(args.keep_foreign && is_foreign()))
      result.top(index).clear_by_warp();
  });
  if (!workspace) return;

  Choice choice = {{0, -1}, false};
  if (shared().scanned) {
    choice = choose(workspace);
  } else if (args.keep_foreign && is_foreign()) {
    return;
  }
  if (args.probs)
    write_probs(choice, args.vocab, static_cast<float*>(args.probs) + index * args.vocab);
  int token = choice.token.id;
  float log_prob = 0;
  if (unsigned(token) < unsigned(args.vocab)) {
    if (row.plan.logprobs >= 0) log_prob = score_choice(choice, workspace, result.top(index));
  } else if (shared().scanned) {
    token = rescue(row), log_prob = row.plan.logprobs >= 0 ? NOT_A_NUMBER : 0;
  }
  if (token >= 0) {
    // Another warp stores what is known already, while warp 0 finds out whether the request ends.
    advance(token, log_prob, [&](float sum) {
      result.token_id(index) = token, result.log_prob(index) = log_prob;
      result.num_tokens(index) = 1, result.sum(index) = sum, result.rank(index) = row.rank;
    });
    if (threadIdx.x == 0) result.finish_reason(index) = row.state.core.finish;
    return;
  }
  if (shared().scanned) fail(fault_of(workspace->sampled));
  if (threadIdx.x == 0) result.put(index, is_foreign() ? Outcome{0, kNone, 0} : row_outcome(row));
}
