// Calls the hooks of `Layer` on every layer, in order. LAYERS is generated, like EDIT_LAYERS.

#include "core/layer.cuh"
#include "core/softmax.cuh"
#include "generated/layers.cuh"

// One thread: a plan that draws from the logits as they are.
INLINE Plan plain_plan(unsigned long long seed, long long position) {
  return {seed, position, 1, 0, 1, false, false, -1, kRaw, -1, false};
}

// One thread: derives what the scan has to record, once the row's parameters are in its plan,
// and clears the counters that the step expects at 0.
INLINE void complete_plan(Row& row, bool wants_probs) {
  Plan& plan = row.plan;
  Shared& sh = shared();
  sh.queued_spans = sh.queued_tiles = sh.raw.searched = sh.raw.tiles = 0;
  plan.scale = __fdividef(kUnitScale / 4, plan.temperature / 4);  // that division ends at 2^126
  int mode = plan.logprobs >= 0 ? plan.logprobs_mode : -1;
  plan.scores_reference = mode == kRaw || (mode == kProcessed && row.reference != row.logits);
  plan.needs_final |= wants_probs || mode == kSampled;
  plan.detail = mode == kProcessed                                         ? kMass
                : plan.top_k == 1                                          ? kBestId
                : (plan.top_k && !plan.joint) || row.active & kEarlyLayers ? kNothing
                                                                           : kMass;
}

#define USUAL(bit, name, L) | LayerBits(L::kUsual) << bit
constexpr LayerBits kUsualLayers = 0 LAYERS(USUAL);
#undef USUAL

#define PLANS(bit, name, L) \
  | LayerBits(&L::applies != &Layer::applies || &L::configure != &Layer::configure) << bit
constexpr LayerBits kRarePlanners = (0 LAYERS(PLANS)) & ~kUsualLayers;
#undef PLANS

// One thread: decides which of `layers` act on the row's request in this step, and plans the step.
INLINE void plan_request(Row& row, LayerBits layers, bool wants_probs) {
  const auto& core = row.state.core;
  LayerBits active = core.uses & layers;
  Plan plan = plain_plan(core.seed, row.generated());
  plan.logprobs = core.logprobs;
  plan.logprobs_mode = core.logprobs_mode;
#define APPLIES(bit, name, L) \
  if (active >> bit & 1 && !L::applies(row)) active &= ~(LayerBits(1) << bit);
#define CONFIGURE(bit, name, L) \
  if ((active & layers) >> bit & 1) L::configure(row, plan);
  layers = kUsualLayers;
  LAYERS(CONFIGURE)
  // The row's first logits wait for this thread, so most requests pass all other tests in one.
  if (layers = kRarePlanners; active & layers) {
    LAYERS(APPLIES)
    LAYERS(CONFIGURE)
  }
#undef APPLIES
#undef CONFIGURE
  row.active = active;
  row.plan = plan;
  complete_plan(row, wants_probs);
}

#define FILTER(bit, name, L) \
  if (kStage >> bit & 1 && shared().row.active >> bit & 1) L::filter(shared().row);

// The whole block: the filters before top-k.
INLINE void filter_early() {
  constexpr LayerBits kStage = kEarlyLayers;
  LAYERS(FILTER)
}

// The whole block: the filters after top-p.
INLINE void filter_late() {
  constexpr LayerBits kStage = kLateLayers;
  LAYERS(FILTER)
}
#undef FILTER

// The whole block, with the view of the draw open.
INLINE void report_layers_draw(int only) {
#define REPORT(bit, name, L) \
  if (shared().row.active >> bit & 1) L::report_draw(shared().row, only);
  LAYERS(REPORT)
#undef REPORT
}

// The whole block, with the view of the row's log-probs open.
INLINE void report_layers(Token token, int only, const TopOutput& top) {
#define REPORT(bit, name, L) \
  if (shared().row.active >> bit & 1) L::report(shared().row, token, only, top);
  LAYERS(REPORT)
#undef REPORT
}

// Any thread: the token that a request gains where its row fails, or -1.
INLINE int rescue(const Row& row) {
  int token = -1;
#define RESCUE(bit, name, L)                  \
  if constexpr (&L::rescue != &Layer::rescue) \
    token = row.state.core.uses >> bit & 1 ? L::rescue(row) : token;
  LAYERS(RESCUE)
#undef RESCUE
  return token;
}

// The whole block, with a barrier after it.
INLINE void reset_layers(Row& row) {
#define RESET(bit, name, L) \
  if (row.state.core.uses >> bit & 1) L::reset(row);
  LAYERS(RESET)
#undef RESET
  __syncthreads();
}

#define FINISHES(bit, name, L) | LayerBits(&L::finish != &Layer::finish) << bit
constexpr LayerBits kFinishingLayers = 0 LAYERS(FINISHES);
#undef FINISHES

#define COUNTS(bit, name, L) | LayerBits(&L::count != &Layer::count) << bit
constexpr LayerBits kCountingLayers = 0 LAYERS(COUNTS);
#undef COUNTS

// One thread.
INLINE void count_token(const Row& row, LayerBits uses, int token, int position) {
#define COUNT(bit, name, L) \
  if (uses >> bit & 1) L::count(row, token, position);
  LAYERS(COUNT)
#undef COUNT
}

// Any thread: the layers that want to know of the request's tokens.
INLINE LayerBits observers(const Row& row) {
  LayerBits layers = 0;
#define OBSERVES(bit, name, L) \
  if constexpr (&L::observe != &Layer::observe) layers |= LayerBits(L::observes(row)) << bit;
  LAYERS(OBSERVES)
#undef OBSERVES
  return row.state.core.uses & layers;
}

// The whole block, with a barrier after it.
NOINLINE void observe_layers(Row&, int from, int to, LayerBits layers = ~LayerBits(0)) {
  Row& row = shared().row;  // the same, but known to lie in shared memory
  LayerBits uses = row.state.core.uses & layers;
#define OBSERVE(bit, name, L) \
  if (uses >> bit & 1 && L::observes(row)) L::observe(row, from, to);
  LAYERS(OBSERVE)
#undef OBSERVE
  __syncthreads();
}

// Any thread: whether one of `layers` must observe each token before it can decide the next. With
// `assuming`, there are `assumed_drafts`. The layers may lack a struct.
INLINE bool needs_history(const Row& row, LayerBits layers, bool assuming) {
  layers &= row.state.core.uses;
#define NEEDS(bit, name, L)                                   \
  if constexpr (&L::needs_history != &Layer::needs_history)   \
    layers &= ~(LayerBits(!L::needs_history(row)) << bit);    \
  if constexpr (&L::assumes_drafts != &Layer::assumes_drafts) \
    layers &= ~(LayerBits(assuming & L::assumes_drafts(row)) << bit);
  LAYERS(NEEDS)
#undef NEEDS
  return layers;
}

// The whole block.
INLINE void prepare_finishes(const Row& row, int from, int to) {
#define PREPARE(bit, name, L) \
  if (row.state.core.uses >> bit & 1) L::prepare_finish(row, from, to);
  LAYERS(PREPARE)
#undef PREPARE
}

// One whole warp: the first reason why a sequence cut to `length` tokens is finished.
INLINE int finish_reason(const Row& row, int length) {
  int first = length >= row.max_seq_len ? kLength : kNone;
#define FINISH(bit, name, L)                                                   \
  if (row.state.core.uses >> bit & 1) {                                        \
    int reason = L::finish(row, length);                                       \
    if (reason != kNone && (first == kNone || reason < first)) first = reason; \
  }
  LAYERS(FINISH)
#undef FINISH
  return first;
}
