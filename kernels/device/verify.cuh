// Verifies draft tokens: the ordinary step, at one depth of the drafts per launch.
//
// A row's node says which of its logits come next: 0 at first, and i + 1 once draft i is accepted.
// Only accepted tokens are added to the slot, so no layer ever sees a rejected one.
//
// In a small batch, the first launch also looks ahead. If a request's layers do not depend on its
// history or can assume the drafts, other blocks decide its later positions at the same time, as if
// all drafts before were accepted, and the block that finishes last adds the tokens for which that
// came true.
//
// For block verification, a launch for each draft comes first, and finds where each row stops.

#include "core/result.cuh"
#include "scan/launch.cuh"
#include "select/block.cuh"

// Any thread: an element of an int32 or int64 matrix, brought into the range of an int.
INLINE int load_index(const void* matrix, bool wide, long long place) {
  if (!wide) return static_cast<const int*>(matrix)[place];
  return min(max(static_cast<const long long*>(matrix)[place], -2ll), (long long)kIntMax);
}

// A row's positions among the logits. With flat logits it has none if its bounds make no sense.
struct Positions {
  int first, count;

  // Any thread.
  INLINE Positions(const VerifyArgs& args, long long index) : first(0), count(args.drafts + 1) {
    if (!args.starts) return;
    first = load_index(args.starts, args.wide_starts, index);
    int end = load_index(args.starts, args.wide_starts, index + 1);
    bool valid = (first >= 0) & (first < end) & (end <= args.num_logits);
    count = valid ? min(end - first, count) : 0;
    first = valid ? first : 0;
  }

  // Where a node's logits are. Those of a node that the row lacks are loaded, but never used.
  INLINE int of(int node) const { return first + (node < count ? node : 0); }
};

// Any thread: draft i of a row that has so many positions, or a negative number if there is none.
INLINE int draft_id(const VerifyArgs& args, long long index, int i, int positions) {
  return i + 1 < positions ? load_index(args.ids, args.wide_ids, index * args.drafts + i) : -1;
}

// The same for the block's row, once it is open.
INLINE int draft_id(const VerifyArgs& args, long long index, int i) {
  return draft_id(args, index, i, shared().row.positions);
}

INLINE bool weighs(const VerifyArgs& args) { return kByBlock && args.weighs; }

// The whole block: the first draft that follows a node and is this token, or -1.
INLINE int find_child(const VerifyArgs& args, long long index, int node, int token) {
  if (!args.parents) return draft_id(args, index, node) == token ? node : -1;
  int child = kIntMax;
  for (int i = threadIdx.x; i < args.drafts; i += kThreads) {
    int parent = load_index(args.parents, args.wide_parents, index * args.parent_stride + i);
    if ((draft_id(args, index, i) == token) & (parent == node - 1)) child = min(child, i);
  }
  child = block_min(child);
  return child < kIntMax ? child : -1;
}

// Block verification gives the same rows to its rule on every back end, and so assumes no drafts.
INLINE bool looks_ahead(const VerifyArgs& args, const Row& row) {
  return !needs_history(row, args.sequential, kAssumesDrafts && args.drafts <= kMaxAssumed);
}

// A row's places in the result.
struct Outputs {
  Result result;
  long long first;

  INLINE Outputs(const VerifyArgs& args, long long index)
      : result{args.result}, first(index * (args.drafts + 1)) {}
  INLINE long long& token(int depth) const { return result.token_id(first + depth); }
  INLINE float& log_prob(int depth) const { return result.log_prob(first + depth); }
  INLINE TopOutput top(int depth) const { return result.top(first + depth); }
};

// The whole block: `choose` for a row without filters, but with no draw: unless the choice is
// certain or the row fails, its token is a stand-in.
INLINE Choice open_unfiltered(const Row& row, const Workspace* workspace) {
  LayerBits edits = row.active & kEditingLayers;
  float top = open_view(row.logits, edits, row.plan.scale, kMass, workspace->sampled).value;
  if (top == INF) return {best_token(), true};
  return {{0, top > -INF ? 0 : -1}, false};
}

// The whole block: the token that rescues a row whose choice has the negative `id`, or else minus
// its `Fault`.
INLINE int without_draw(const VerifyArgs& args, long long index, int id,
                        const Workspace* workspace) {
  if (!shared().scanned) return shared().row.positions ? -kBeamVerified : -kBadBounds;
  if (int token = rescue(shared().row); token >= 0) return token;
  return id == -kNanDraft ? id : -fault_of(workspace->sampled);
}

// The whole block: decides and reports the token at one depth, or minus the row's `Fault` there. A
// launch that weighs does that instead.
INLINE void decide(const VerifyArgs& args, long long index, int node, int depth,
                   const Workspace* workspace) {
  const Row& row = shared().row;
  int draft = args.probs ? draft_id(args, index, node) : -1;
  bool filtered =
      row.plan.top_k | (row.plan.top_p < 1) | (row.active & (kEarlyLayers | kLateLayers));
  Choice choice = {{0, -1}, false};
  if (shared().scanned)
    choice = args.probs && !filtered ? open_unfiltered(row, workspace) : choose(workspace);
  DraftProbs q = {static_cast<const float*>(args.probs) + index * args.probs_stride +
                      node * args.probs_node_stride,
                  draft >= 0 ? min(args.probs_width, args.vocab) : 0};
  Chain* chain = static_cast<Chain*>(args.chains) + index;
  if (weighs(args))
    return weigh_draft(*chain, node, draft, q, choice, draft_id(args, index, node + 1) >= 0);
  if (args.probs && choice.token.id >= 0 && !choice.certain) {
    int stop = kByBlock ? chain->stop : -1;
    if (draft >= 0 && draft < q.width && q.of[draft] != q.of[draft]) {
      choice.token = {0, -kNanDraft};
    } else if (kByBlock && node < stop) {
      choice.token = {value_in_view(draft), draft};
    } else {
      bool stops = kByBlock && node == stop;
      choice.token = accept_or_resample(draft < args.vocab && !stops ? draft : -1, q,
                                        stops ? chain->stop_weight : 1);
    }
  }
  bool drew = unsigned(choice.token.id) < unsigned(args.vocab);
  Outputs outputs(args, index);
  float log_prob = 0;
  if (drew && row.plan.logprobs >= 0) {
    auto open_reports = [&] { outputs.result.open_reports(outputs.first + depth); };
    log_prob = score_choice(choice, workspace, outputs.top(depth), open_reports).value;
  }
  int token = drew ? choice.token.id : without_draw(args, index, choice.token.id, workspace);
  if (threadIdx.x == 0) {
    if (!drew && row.state.core.logprobs >= 0) log_prob = NOT_A_NUMBER;
    outputs.token(depth) = token, outputs.log_prob(depth) = log_prob;
  }
}

// The whole block: completes the result of a row that has added `count` tokens.
INLINE void finish_row(const VerifyArgs& args, long long index, int count) {
  const Row& row = shared().row;
  Outputs outputs(args, index);
#pragma unroll 1
  for (int depth = count + warp(); depth <= args.drafts; depth += kWarps) {
    outputs.result.clear_by_warp(outputs.first + depth);
    if (lane()) continue;
    outputs.token(depth) = -1, outputs.log_prob(depth) = 0;
    if (depth < args.drafts) outputs.result.path(index * args.drafts + depth) = -1;
  }
  if (threadIdx.x == 0) {
    Outcome outcome = row_outcome(row);
    outputs.result.num_tokens(index) = count;
    outputs.result.finish_reason(index) = outcome.finish, outputs.result.sum(index) = outcome.sum;
  }
}

// The whole block: adds the decided tokens from `args.depth` to below `end`, for as long as each is
// a draft, and leaves the row's next node: -1 if it is done.
INLINE void commit(const VerifyArgs& args, long long index, int node, int end) {
  const Row& row = shared().row;
  Outputs outputs(args, index);
  int depth = args.depth;
  if (!row.running()) node = -1;
#pragma unroll 1
  while (node >= 0 && depth < end) {
    int token = outputs.token(depth);
    float log_prob = outputs.log_prob(depth);
    int child = depth < args.max_depth ? find_child(args, index, node, token) : -1;
    if (token < 0) {  // tested late, so that the draft travels with the token
      fail(-token);
      node = -1;
      break;
    }
    advance(token, log_prob);
    if (threadIdx.x == 32 && depth < args.drafts)
      outputs.result.path(index * args.drafts + depth) = child;
    __syncthreads();
    node = child >= 0 && row.running() ? child + 1 : -1;
    ++depth;
  }
  if (threadIdx.x == 0) static_cast<long long*>(args.nodes)[index] = node;
  if (node < 0) finish_row(args, index, depth);
}

// Any thread: the arguments with which `scan_slot` reads the logits at a place.
INLINE RowArgs inputs_at(const VerifyArgs& args, int place, int ahead) {
  RowArgs inputs = args;
  inputs.logits = static_cast<Logit*>(args.logits) + place * args.node_stride;
  inputs.reference = static_cast<Logit*>(args.reference) + place * args.node_stride;
  inputs.bitmask = static_cast<unsigned*>(args.bitmask) + place * args.bitmask_node_stride;
  if (ahead) {
    inputs.workspace = static_cast<Workspace*>(args.ahead_workspace) + (ahead - 1) * args.rows;
    inputs.counters = static_cast<unsigned*>(args.ahead_counters) + ahead * args.rows;
  }
  return inputs;
}

// The whole block: its share of one position of one row.
INLINE void verify_position(const VerifyArgs& args) {
  Row& row = shared().row;
  RowBlock place(args.blocks);
  int ahead = unsigned(place.index) / args.rows, index = place.index -= ahead * args.rows;
  await_predecessor();
  int node = ahead;
  if (args.depth && !weighs(args)) node = static_cast<const long long*>(args.nodes)[index];
  if (args.depth && weighs(args))
    node = static_cast<const Chain*>(args.chains)[index].weight > 0 ? args.depth : -1;
  if (node < 0) return;

  Positions positions(args, index);
  if (threadIdx.x == 32) row.positions = positions.count, assumed_drafts().count = 0;
  int needed = weighs(args) ? node : ahead - 1;  // a draft without which there is nothing to do
  int draft = needed < 0 ? positions.count - 1 : draft_id(args, index, needed, positions.count);
  auto plan_position = [&] {
    if (row.state.core.uses & args.refused || draft < 0) return false;
    if (ahead | weighs(args)) {
      if (!looks_ahead(args, row)) return false;
      if (int i = kThreads - 1 - threadIdx.x; kAssumesDrafts && i < min(ahead, kMaxAssumed))
        assumed_drafts().ids[i] = draft_id(args, index, i);
      if (threadIdx.x == 0) {
        row.state.core.length += ahead + (kByBlock ? args.shift : 0);
        assumed_drafts().count = min(ahead, kMaxAssumed);
        plan_request(row, args.layers, args.probs);
      }
      __syncthreads();
    }
    return true;
  };
  auto meanwhile = [&] {
    prepare_draw();
    if (Outputs outputs(args, index); warp() == kWarps - 2 && !place.block && !weighs(args))
      outputs.result.clear_by_warp(outputs.first + args.depth + ahead);
  };
  const Workspace* workspace = scan_slot(inputs_at(args, positions.of(node), ahead), place,
                                         args.probs, plan_position, meanwhile);
  if (!workspace) return;
  decide(args, index, node, args.depth + ahead, workspace);
  if (weighs(args)) return;
  if (shared().scanned && ahead && threadIdx.x == 0) row.state.core.length -= ahead;

  if (!scanned_last(static_cast<unsigned*>(args.ahead_counters) + index, args.reach)) return;
  commit(args, index, node - ahead, args.depth + (looks_ahead(args, row) ? args.reach : 1));
}
