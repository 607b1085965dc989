// A decoding step without a slot: scan, choose and report, in one launch.

#include "ops/operator.cuh"
#include "ops/repetition.cuh"

// Any thread: the rule of `is_greedy` in portable/rules.py.
INLINE bool is_greedy(float temperature, long long k, float p) {
  return temperature == 0 || (p == 0 && k <= 0);
}

// One whole warp: checks the row's parameters, and plans its step as the layers would.
INLINE void plan_sample(const SampleArgs& args, long long index, Cells cells) {
  long long seed = cells.integer(kSeedColumn), position = cells.integer(kPositionColumn);
  long long k = cells.integer(kTopKColumn), banned = cells.integer(kBannedIdColumn);
  float temperature = cells.real(kTemperatureColumn), p = cells.real(kTopPColumn);
  float min_p = cells.real(kMinPColumn), threshold = cells.real(kThresholdColumn);
  float penalty = cells.real(kPenaltyColumn);
  bool joint = cells.integer(kJointColumn);
  if (lane() != 0) return;
  Row& row = shared().row;
  row.skipped =
      !((position >= 0) & (k >= -1) & is_within(temperature, kFloatMax) & is_within(p, 1) &
        is_within(min_p, 1) & (threshold == threshold) & is_penalty(penalty));

  if (args.splits_seed && index) seed = philox(seed, index, kSplit).first;
  Plan plan = plain_plan(seed, position);
  bool greedy = is_greedy(temperature, k, p) || (p == 0 && args.zero_p_is_greedy);
  plan.top_k = greedy ? 1 : k > 0 && k < args.vocab ? k : 0;
  if (temperature > 0) plan.temperature = fmaxf(temperature, kTiny);
  if (p > 0) plan.top_p = fmaxf(p, kTiny);
  plan.clipped = args.clipped;
  plan.joint = joint & (plan.top_k > 1) & (plan.top_p < 1);
  plan.logprobs = args.logprobs;
  plan.logprobs_mode = args.logprobs_mode;

  row.plan = plan;
  row.state.min_p.min_p = row.state.late_min_p.min_p = fmaxf(min_p, kTiny);
  row.state.threshold.least = threshold;
  row.state.repetition.penalty = penalty;
  row.state.banned_id.id = banned;
  row.bitmask = static_cast<const unsigned*>(args.seen) + index * (kTableWidth / 32);
  row.active = (min_p > 0) * (args.min_p_last ? kLateMinPLayerBit : kMinPLayerBit) |
               (threshold > 0) * kThresholdLayerBit |
               (args.seen && penalty != 1) * kRepetitionLayerBit |
               (banned >= 0 && banned < args.vocab) * kBannedIdLayerBit;
  complete_plan(row, args.probs);
}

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
    log_prob = score_choice(choice, workspace, top);
  } else {
    top.clear_from(0);
  }
  if (threadIdx.x == 0) static_cast<float*>(args.log_probs)[index] = log_prob;
}
