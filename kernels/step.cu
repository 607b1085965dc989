// One decoding step: scan, choose, report and advance, in one launch.

KERNEL step(const StepArgs args) {
  const Row& row = shared().row;
  Place place(args.blocks);
  auto is_mine = [&] {
    return args.route == kEveryRow || (args.route == kTopKRows) == (row.plan.top_k > 0);
  };
  const Workspace* workspace = scan_slot(args, place, args.probs, is_mine);
  if (!workspace) return;

  long long index = place.index;
  auto top = [&]() -> TopOutput {
    return {static_cast<long long*>(args.top_ids) + index * args.max_logprobs,
            static_cast<float*>(args.top_log_probs) + index * args.max_logprobs, args.max_logprobs};
  };
  bool foreign = row.state.core.live && !is_mine(), running = row.running() && !foreign;
  if (foreign && args.keep_foreign) return;
  bool scored = row.plan.logprobs >= 0;
  // A warp that has no tiles to load does this now, so that nothing has to wait for it.
  if (warp() == kWarps - 2) top().clear_by_warp();
  Choice choice = {{0, -1}, false};
  if (running) choice = choose(workspace);
  bool drew = unsigned(choice.token.id) < unsigned(args.vocab);

  if (args.probs)
    write_probs(choice, args.vocab, static_cast<float*>(args.probs) + index * args.vocab);
  float log_prob = drew & scored ? score_choice(choice, workspace, top()) : 0;
  auto report = [&](int token, int reason, float sum) {
    static_cast<long long*>(args.token_ids)[index] = token;
    static_cast<int*>(args.num_tokens)[index] = drew;
    static_cast<int*>(args.finish_reasons)[index] = reason;
    static_cast<float*>(args.log_probs)[index] = log_prob;
    static_cast<float*>(args.cum_log_probs)[index] = sum;
  };
  const auto& core = row.state.core;
  if (drew) {
    advance(choice.token.id, log_prob);
    if (threadIdx.x == 0) report(choice.token.id, core.finish, core.cum_log_prob);
    return;
  }
  if (running) fail();
  if (threadIdx.x != 0) return;
  if (core.live && !foreign) {
    report(row.generated() ? core.last_token : 0, core.finish, core.cum_log_prob);
  } else {
    report(0, row.skipped || foreign ? kNone : kError, 0);
  }
}
