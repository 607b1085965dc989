// Log-probs and probabilities. The whole block calls every function here.

#include "core/top_output.cuh"
#include "select/draw.cuh"

// Reports a distribution that has all its mass on `only`, and returns the log-prob of `id`.
INLINE float score_certain(int only, int id, int wanted, const TopOutput& top) {
  if (wanted && threadIdx.x == 0) top.put(0, only, 0);
  top.clear_from(wanted ? 1 : 0);
  return id == only ? 0 : -INF;
}

// Any thread.
INLINE float value_in_view(int id) { return element(read_span(id & -kSpan), id % kSpan); }

// Any thread, given the logarithm of the kept set's mass.
INLINE float log_prob_in_view(Token token, float log_mass) {
  const Kept& kept = shared().kept;
  bool clipped = (token.id == kept.clipped_id) & (token.value > -INF);
  return (clipped ? log2f(kept.clipped_weight) : view_softmax().exponent(token.value)) * kLn2 -
         log_mass;
}

// Reports the best `wanted` tokens of the kept set, and returns the log-prob of `token` in it.
INLINE float score_view(Token token, int wanted, TopOutput top) {
  Shared& sh = shared();
  if (sh.view.top == INF) return score_certain(best_token().id, token.id, wanted, top);
  post_mass();
  int n = 0;
  if (wanted && sh.view.narrowed) {
    // `measure` leaves the old maximum in a tile that has lost all its tokens.
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      if (__float_as_int(sh.tiles[own_tile(i)].mass) < 0) sh.tiles[own_tile(i)].top = -INF;
  }
  if (wanted) {
    n = gather_best(wanted);
  } else {
    __syncthreads();
  }
  float log_mass = logf(posted_mass());
  auto log_prob = [&](Token t) { return log_prob_in_view(t, log_mass); };
  if (int i = threadIdx.x; i < n)
    top.put(i, sh.candidates.token[i].id, log_prob(sh.candidates.token[i]));
  top.clear_from(n);
  return log_prob(token);
}

// Reports what the raw search has found, and returns the raw log-prob of `id`.
NOINLINE float score_searched(int id, TopOutput top) {
  Shared& sh = shared();
  float value = load_value(sh.row.reference, id), log_mass = logf(posted_mass());
  int wanted = sh.row.plan.logprobs;
  SoftmaxScale softmax(sh.raw.top, kUnitScale);
  auto log_prob = [&](float z) { return softmax.exponent(z) * kLn2 - log_mass; };
  rank_keys(sh.gathered, [&](int index, Key key, int rank) {
    if (rank < wanted) top.put(rank, id_of(key), log_prob(sh.candidates.value[index]));
  });
  top.clear_from(wanted);
  return log_prob(value);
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

// `score_choice`, by a selection of its own.
NOINLINE float score_afresh(Choice choice, const Workspace* workspace, TopOutput top) {
  const Plan& plan = shared().row.plan;
  Token token = choice.token;
  if (scores_unfiltered(plan)) {
    token = open_unfiltered_view(token.id, workspace);
  } else if (choice.certain) {
    return score_certain(token.id, token.id, plan.logprobs, top);
  }
  return score_view(token, plan.logprobs, top);
}

// Defined in hooks.cuh, after the layers.
INLINE void report_layers(Token token, int only, const TopOutput& top);

// `score_choice`, for a row on which layers report too.
NOINLINE float score_with_layers(Choice choice, const Workspace* workspace, TopOutput top) {
  const Shared& sh = shared();
  int id = choice.token.id;
  bool searched = raw_search_succeeded();
  float log_prob = searched ? score_searched(id, top) : score_afresh(choice, workspace, top);
  __syncthreads();
  if (searched) open_unfiltered_view(id, workspace);
  Token token = {NOT_A_NUMBER, id};
  int only = id;
  if (scores_unfiltered(sh.row.plan) || !choice.certain) {
    token.value = value_in_view(id);
    only = sh.view.top == INF ? best_token().id : -1;
  }
  report_layers(token, only, top);
  return log_prob;
}

// Reports the log-probs that the plan asks for, and returns the chosen token's. Ends the view that
// `choose` left.
INLINE float score_choice(Choice choice, const Workspace* workspace, TopOutput top) {
  if (shared().row.active & kReportLayers) return score_with_layers(choice, workspace, top);
  if (raw_search_succeeded()) return score_searched(choice.token.id, top);
  return score_afresh(choice, workspace, top);
}

// Writes the distribution that `choice` was drawn from; all zeros if there is no choice.
NOINLINE void write_probs(Choice choice, int vocab, float* probs) {
  probs = global(probs);
  int only = choice.certain ? choice.token.id : -1;
#pragma unroll 1
  for (int id = threadIdx.x; id < vocab; id += kThreads) probs[id] = id == only;
  if (choice.certain || choice.token.id < 0) return;
  float unit = 1 / kept_mass();
  SoftmaxScale softmax = view_softmax();
  visit_queued(0, queue_tiles(-INF), [&](const Span& span, int id) {
    Span weights = kept_weights(span, id, softmax);
#pragma unroll
    for (int j = 0; j < kSpan; ++j)
      if (weights.z[j] > 0) probs[id + j] = weights.z[j] * unit;
  });
}
