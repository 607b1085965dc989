// Log-probs and probabilities. The whole block calls every function here.

#include "core/top_output.cuh"
#include "select/choose.cuh"

// Reports a distribution that has all its mass on `only`, and returns the log-prob of `id`.
INLINE float score_certain(int only, int id, int wanted, const TopOutput& top) {
  if (wanted && threadIdx.x == 0) top.put(0, only, 0);
  top.clear_from(wanted ? 1 : 0);
  return id == only ? 0 : -INF;
}

// Any thread, given the logarithm of the kept set's mass.
INLINE float log_prob_in_view(Token token, float log_mass) {
  const Kept& kept = shared().kept;
  bool clipped = (token.id == kept.clipped_id) & (token.value > -INF);
  if (clipped) return fmaf(log2f(kept.clipped_weight), kLn2, -log_mass);
  return view_softmax().log_prob(token.value, log_mass);
}

// Reports the best `wanted` tokens of the kept set, and returns the log-prob of `token` in it. With
// `sampled`, the view is the distribution of a draw.
INLINE float score_view(Token token, int wanted, TopOutput top, bool sampled = false) {
  Shared& sh = shared();
  if (sh.view.top == INF) return score_certain(best_token().id, token.id, wanted, top);
  float mass = sampled ? sampled_mass() : 0;
  if (wanted | !sampled) post_mass();
  int n = 0;
  if (wanted && sh.view.narrowed) {
    // `measure` leaves the old maximum in a tile that has lost all its tokens.
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      if (__float_as_int(sh.tiles[own_tile(i)].mass) < 0) sh.tiles[own_tile(i)].top = -INF;
  }
  if (wanted) {
    n = gather_best(wanted);
  } else if (!sampled) {
    __syncthreads();
  }
  float log_mass = logf(sampled ? mass : posted_mass());
  auto log_prob = [&](Token t) { return log_prob_in_view(t, log_mass); };
  if (int i = threadIdx.x; i < n)
    top.put(i, sh.candidates.token[i].id, log_prob(sh.candidates.token[i]));
  top.clear_from(n);
  return log_prob(token);
}

// Any thread: the token that the row gains.
INLINE int taken_id(int drawn) {
  int given = shared().row.plan.given;
  return given >= 0 ? given : drawn;
}

// Reports what the raw search has found, and returns the taken token with its raw log-prob.
NOINLINE Token score_searched(int drawn, TopOutput top) {
  Shared& sh = shared();
  int id = taken_id(drawn);
  float value = load_value(sh.row.reference, id), log_mass = logf(posted_mass());
  int wanted = sh.row.plan.logprobs;
  SoftmaxScale softmax(sh.raw.top, kUnitScale);
  auto log_prob = [&](float z) { return softmax.log_prob(z, log_mass); };
  rank_keys(sh.gathered, [&](int index, Key key, int rank) {
    if (rank < wanted) top.put(rank, id_of(key), log_prob(sh.candidates.value[index]));
  });
  top.clear_from(wanted);
  return {log_prob(value), id};
}

// Whether the row's log-probs are of another distribution than the one that it draws from.
INLINE bool scores_unfiltered(const Plan& plan) {
  return plan.scores_reference || plan.logprobs_mode == kProcessed;
}

// Opens the view of that distribution, and returns the token with its value there.
INLINE Token open_unfiltered_view(int id, const Workspace* workspace) {
  const Row& row = shared().row;
  bool raw = row.plan.scores_reference;
  if (raw) prefetch(row.reference + id);
  open_view(raw ? row.reference : row.logits, raw ? 0 : row.active & kEditingLayers,
            raw ? kUnitScale : row.plan.scale, kMass,
            raw ? workspace->reference : workspace->sampled);
  return {raw ? load_value(row.reference, id) : value_in_view(id), id};
}

// `score_choice` for raw and processed log-probs, by a selection of its own.
NOINLINE Token score_unfiltered(int drawn, const Workspace* workspace, TopOutput top) {
  Token token = open_unfiltered_view(taken_id(drawn), workspace);
  return {score_view(token, shared().row.plan.logprobs, top), token.id};
}

// `score_choice` for "sampled" log-probs.
NOINLINE Token score_sampled(Choice choice, TopOutput top) {
  Token token = choice.token;
  int id = taken_id(token.id), wanted = shared().row.plan.logprobs;
  if (choice.certain) return {score_certain(token.id, id, wanted, top), id};
  if (id != token.id) token = {value_in_view(id), id};
  return {score_view(token, wanted, top, true), id};
}

INLINE Token score_afresh(Choice choice, const Workspace* workspace, TopOutput top) {
  if (!scores_unfiltered(shared().row.plan)) return score_sampled(choice, top);
  return score_unfiltered(choice.token.id, workspace, top);
}

// Defined in hooks.cuh, after the layers.
INLINE void report_layers_draw(int only);
INLINE void report_layers(Token token, int only, const TopOutput& top);

// `score_choice`, for a row on which layers report too. They may have planned log-probs that the
// request does not ask for.
NOINLINE Token score_with_layers(Choice choice, const Workspace* workspace, TopOutput top) {
  const Shared& sh = shared();
  int only = choice.certain ? choice.token.id : -1;
  report_layers_draw(only);
  bool searched = raw_search_succeeded();
  Token scored =
      searched ? score_searched(choice.token.id, top) : score_afresh(choice, workspace, top);
  int id = scored.id;
  __syncthreads();
  if (searched) open_unfiltered_view(id, workspace);
  Token token = {NOT_A_NUMBER, id};
  if (scores_unfiltered(sh.row.plan) || !choice.certain) {
    token.value = value_in_view(id);
    only = sh.view.top == INF ? best_token().id : -1;
  }
  report_layers(token, only, top);
  return {sh.row.state.core.logprobs >= 0 ? scored.value : 0, id};
}

// Reports the log-probs that the plan asks for, and returns the taken token with its log-prob. Ends
// the view that `choose` left. A kernel that passes `open_reports` serves layers that report.
template <class OpenReports = Idle>
INLINE Token score_choice(Choice choice, const Workspace* workspace, TopOutput top,
                          OpenReports open_reports = {}) {
  if (shared().row.active & kReportLayers)
    return open_reports(), score_with_layers(choice, workspace, top);
  if (raw_search_succeeded()) return score_searched(choice.token.id, top);
  return score_afresh(choice, workspace, top);
}

// Writes the distribution that `choice` was drawn from; all zeros if there is no choice. It returns
// the choice, so that no caller has to spill it.
NOINLINE Choice write_probs(Choice choice, int vocab, float* probs) {
  probs = global(probs);
  int only = choice.certain ? choice.token.id : -1;
#pragma unroll 1
  for (int id = threadIdx.x; id < vocab; id += kThreads) probs[id] = id == only;
  if (choice.certain || choice.token.id < 0) return choice;
  float unit = 1 / kept_mass();
  SoftmaxScale softmax = view_softmax();
  visit_queued(0, queue_tiles(-INF), [&](const Span& span, int id) {
    Span weights = kept_weights(span, id, softmax);
#pragma unroll
    for (int j = 0; j < kSpan; ++j)
      if (weights.z[j] > 0) probs[id + j] = weights.z[j] * unit;
  });
  return choice;
}
