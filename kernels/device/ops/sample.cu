// A decoding step without a slot: scan, choose and report, in one launch.

#include "ops/plan.cuh"

KERNEL sample(const SampleArgs args) {
  const Row& row = shared().row;
  RowBlock place(args.blocks);
  long long index = place.index;
  ScanRange range(args.vocab, place.block, args.blocks);
  Batch batch = open_row(args, index, range, [&](Cells cells) { plan_sample(args, index, cells); });
  Workspace* workspace = static_cast<Workspace*>(args.workspace) + index;
  if (!row.skipped) scan(range, batch, workspace);
  prepare_draw();
  if (!arrived_last(args, index)) return;

  Choice choice = {{0, -1}, false};
  if (!row.skipped) choice = choose(workspace);
  bool drew = choice.token.id >= 0 && choice.token.id < args.vocab;
  if (threadIdx.x == 0) {
    static_cast<long long*>(args.token_ids)[index] = drew ? choice.token.id : 0;
    static_cast<unsigned char*>(args.valid)[index] = drew;
  }
  if (args.probs)
    write_probs(choice, args.vocab, static_cast<float*>(args.probs) + index * args.vocab);
  if (args.logprobs < 0) return;
  TopOutput top = top_output(args, index);
  float log_prob = 0;
  if (drew) {
    log_prob = score_choice(choice, workspace, top).value;
  } else {
    top.clear_from(0);
  }
  if (threadIdx.x == 0) static_cast<float*>(args.log_probs)[index] = log_prob;
}
