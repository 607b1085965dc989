// Block verification (Sun et al., 2024), which judges a chain of drafts as a whole.
//
// A weight w starts at 1, and after each draft becomes min(1, w * p / q), so a later draft that the
// target likes can make up for an earlier one. Each position that follows a draft offers to stop,
// with the chance r / (r + 1 - w), where r is the mass of max(w * p - q, 0). The last that offers
// does stop: the drafts before it are accepted, and its token comes from that residual.

#include "select/log_probs.cuh"
#include "select/residual.cuh"

// What a row's launches tell each other.
struct Chain {
  float weight;       // w at the next position, or 0 if no later one can stop
  int stop;           // the last position so far that has offered, or -1 to go token by token
  float stop_weight;  // w there
};
static_assert(sizeof(Chain) == kChainBytes);

// The whole block: weighs the draft at a position, given the choice that has opened its view.
// `more` says whether another draft follows. A position that fails ends the chain.
NOINLINE void weigh_draft(Chain& stored, int node, int draft, DraftProbs q, Choice choice,
                          int more) {
  const Row& row = shared().row;
  Chain chain = node ? *global(&stored) : Chain{1, shared().scanned ? 0 : -1, 1};
  // The numbers belong to this call: later ones must not meet those of positions that it rejects.
  auto chance = [&](int at) {
    return uniform(philox(row.plan.seed, row.plan.position - node, kAcceptDraft, at).first);
  };
  float weight = chain.weight, residual = weight, next = 0, u = chance(node);
  float proposed = unsigned(draft) < unsigned(q.width) ? global(q.of)[draft] : 0;
  if (choice.token.id >= 0 && choice.certain) {
    if (draft == choice.token.id) residual = 0, next = weight;
  } else if (choice.token.id >= 0 && proposed == proposed) {
    float mass = kept_mass();
    if (draft < row.vocab) {
      int id = draft & -kSpan;
      float p = element(kept_weights(read_span(id), id, view_softmax()), draft - id) / mass;
      if (p > 0) next = weight * p >= proposed ? 1 : weight * p / proposed;
    }
    if (weight < 1 && u < weight) {  // otherwise the residual's mass, at most w, cannot matter
      measure_residual(q, mass / weight);
      residual = mass_of_tiles(-INF) * weight / mass;
    }
  }
  if (node && (weight == 1 || u * (residual + (1 - weight)) < residual))
    chain.stop = node, chain.stop_weight = weight;
  if (!more && chance(node + 1) < next) chain.stop = node + 1;
  chain.weight = more && next > kLeastWeight ? next : 0;
  __syncthreads();
  if (threadIdx.x == 0) *global(&stored) = chain;
}
