// One decoding step: scan, choose, report and advance, in one launch.

KERNEL step(const StepArgs args) {
  const Row& row = shared().row;
  Place place(args.blocks);
  auto is_mine = [&] {
    return args.route == kEveryRow || (args.route == kTopKRows) == (row.plan.top_k > 0);
  };
  const Workspace* workspace = scan_slot(args, place, args.probs, is_mine);
  if (!workspace) return;

  bool foreign = row.state.core.live && !is_mine();
  if (foreign && args.keep_foreign) return;
  bool skipped = row.skipped || foreign, running = row.running() && !foreign;
  Choice choice = {{0, -1}, false};
  if (running) choice = choose(workspace);
  bool drew = choice.token.id >= 0 && choice.token.id < args.vocab;

  long long index = place.index;
  if (args.probs)
    write_probs(choice, args.vocab, static_cast<float*>(args.probs) + index * args.vocab);
  TopOutput top = {static_cast<long long*>(args.top_ids) + index * args.max_logprobs,
                   static_cast<float*>(args.top_log_probs) + index * args.max_logprobs,
                   args.max_logprobs};
  float log_prob = 0;
  if (drew && row.plan.logprobs >= 0) {
    log_prob = score_choice(choice, workspace, top);
  } else {
    top.clear_from(0);
  }

  if (drew) {
    advance(choice.token.id, log_prob);
  } else if (running) {
    fail();
  }
  if (threadIdx.x == 0) {
    const auto& core = row.state.core;
    bool shown = core.live && !skipped;
    static_cast<long long*>(args.token_ids)[index] = shown && row.generated() ? core.last_token : 0;
    static_cast<int*>(args.num_tokens)[index] = drew;
    static_cast<int*>(args.finish_reasons)[index] = shown ? core.finish : skipped ? kNone : kError;
    static_cast<float*>(args.log_probs)[index] = log_prob;
    static_cast<float*>(args.cum_log_probs)[index] = shown ? core.cum_log_prob : 0;
  }
}
