// The plan of a row whose filters come from an operator's arguments.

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

  // The seed that `torch.randint(2**62)` would take from a generator in this state.
  if (args.generator_offset >= 0) seed = philox(seed, args.generator_offset / 4, 0).first << 2 >> 2;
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
