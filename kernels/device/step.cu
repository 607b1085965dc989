// One decoding step: scan, choose, report and advance, in one launch.

#include "scan/launch.cuh"
#include "select/log_probs.cuh"

KERNEL step(const StepArgs args) {
  const Row& row = shared().row;
  RowBlock place(args.blocks);
  auto is_mine = [&] {
    return args.route == kEveryRow || (args.route == kTopKRows) == (row.plan.top_k > 0);
  };
  long long index = place.index;
  auto top = [&]() -> TopOutput {
    return {static_cast<long long*>(args.top_ids) + index * args.max_logprobs,
            static_cast<float*>(args.top_log_probs) + index * args.max_logprobs, args.max_logprobs};
  };
  auto is_foreign = [&] { return row.state.core.live && !is_mine(); };
  const Workspace* workspace = scan_slot(args, place, args.probs, is_mine, [&] {
    prepare_draw();
    if (warp() == kWarps - 2 && place.block == 0 && !(args.keep_foreign && is_foreign()))
      top().clear_by_warp();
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
  auto report = [&](int token, int count, float log_prob, float sum) {
    static_cast<long long*>(args.token_ids)[index] = token;
    static_cast<int*>(args.num_tokens)[index] = count;
    static_cast<float*>(args.log_probs)[index] = log_prob;
    static_cast<float*>(args.cum_log_probs)[index] = sum;
  };
  auto report_finish = [&](int reason) { static_cast<int*>(args.finish_reasons)[index] = reason; };
  const auto& core = row.state.core;
  if (int token = choice.token.id; unsigned(token) < unsigned(args.vocab)) {
    float log_prob = row.plan.logprobs >= 0 ? score_choice(choice, workspace, top()) : 0;
    advance(token, log_prob, [&](float sum) { report(token, 1, log_prob, sum); });
    if (threadIdx.x == 0) report_finish(core.finish);
    return;
  }
  if (shared().scanned) fail();
  if (threadIdx.x != 0) return;
  if (core.live && is_mine()) {
    report_finish(core.finish);
    report(row.generated() ? core.last_token : 0, 0, 0, core.cum_log_prob);
  } else {
    report_finish(row.skipped || core.live ? kNone : kError);
    report(0, 0, 0, 0);
  }
}
