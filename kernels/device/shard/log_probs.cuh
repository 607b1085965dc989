// The log-probs of select/log_probs.cuh across ranks. The whole block calls every function here.

#include "select/log_probs.cuh"
#include "shard/messages.cuh"

INLINE bool reports_certainty(const Progress& progress) {
  return progress.way == kCertain && shared().row.plan.logprobs_mode == kSampled;
}

// Adds this rank's part of the distribution that the plan asks for to its pick.
INLINE void post_report(const Workspace* workspace, const Progress& progress, ShardPick& pick,
                        Token* best) {
  Shared& sh = shared();
  const Plan& plan = sh.row.plan;
  if (reports_certainty(progress)) return;
  if (plan.scores_reference) pick.value = load_value(sh.row.logits, pick.id);
  if (plan.logprobs_mode != kSampled) open_local_view(workspace, kMass, plan.scores_reference);
  pick.top = sh.view.top;
  pick.clipped_id = sh.kept.clipped_id;
  if (pick.top == INF) {
    pick.clipped_id = best_token().id;  // here it names the token that has all the mass
    return;
  }
  pick.mass = kept_mass();
  if (!plan.logprobs) return;
  if (sh.view.narrowed) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      if (__float_as_int(sh.tiles[own_tile(i)].mass) < 0)  // as in `score_view`
        sh.tiles[own_tile(i)].top = -INF;
  }
  post_best(plan.logprobs, best);
}

// Reports the row's best tokens, and returns the log-prob of `token`.
INLINE float read_reports(const ShardArgs& args, const Progress& progress, Token token,
                          const TopOutput& out) {
  const Plan& plan = shared().row.plan;
  int wanted = plan.logprobs, clipped_id = -1;
  if (reports_certainty(progress)) return score_certain(token.id, token.id, wanted, out);
  Message<ShardPick> message = picks(args);
  float top = -INF;
#pragma unroll 1
  for (int rank = 0; rank < args.ranks; ++rank) {
    const ShardPick& pick = message.from(rank);
    if (pick.top == INF) return score_certain(pick.clipped_id, token.id, wanted, out);
    top = fmaxf(top, pick.top);
    clipped_id = max(clipped_id, pick.clipped_id);
  }
  SoftmaxScale softmax(top, plan.scores_reference ? kUnitScale : plan.scale);
  double mass = 0;
#pragma unroll 1
  for (int rank = 0; rank < args.ranks; ++rank)
    mass += message.from(rank).mass * softmax(message.from(rank).top);
  float log_mass = logf(mass);
  auto log_prob = [&](Token t) {
    if (t.id != clipped_id) return softmax.log_prob(t.value, log_mass);
    return log2f(progress.clipped) * kLn2 - log_mass;
  };
  int n =
      wanted ? merge_best(message.tokens_from(0), message.stride, args.ranks, wanted, softmax) : 0;
  if (int i = threadIdx.x; i < n)
    out.put(i, shared().candidates.token[i].id, log_prob(shared().candidates.token[i]));
  out.clear_from(n);
  return log_prob(token);
}
