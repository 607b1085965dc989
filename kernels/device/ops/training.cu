// A given token's "sampled" log-prob, and the entropy, over the set that filters keep or that a
// list names. The filters are the step's own code, and select/tally.cuh says why the bits agree.

#include "layers/common/depths.cuh"
#include "ops/plan.cuh"
#include "ops/policy.cuh"

struct Scored {
  float log_prob;
  Policy policy;
};

INLINE Scored without_answer() { return {NOT_A_NUMBER, {kNoAnswer, -1, 0, 0, 0, NOT_A_NUMBER}}; }
INLINE Scored with_certainty(bool is_given) { return {is_given ? 0 : -INF, {kFlat, -1}}; }

// Any thread: whether this is the first thread to meet the id. The table starts as zeros.
INLINE bool is_new(unsigned* table, unsigned id) {
  static_assert(2 * kMaxListed <= 2 * kBins && 2 * kBins == 1 << 12);
  for (unsigned place = id * 0x9e3779b9u >> 20;; place = (place + 1) % (2 * kBins))
    if (unsigned met = atomicCAS(table + place, 0u, id + 1); !met || met == id + 1) return !met;
}

// The whole block: scores a row from its listed logits alone.
INLINE Scored score_listed(const int (&ids)[kListedEach]) {
  const Row& row = shared().row;
  unsigned* table = shared().histogram.low;
  float values[kListedEach], best = -INF, own = -INF;
#pragma unroll
  for (int u = 0; u < kListedEach; ++u)
    values[u] = ids[u] < 0           ? -INF
                : ids[u] < row.vocab ? load_value(row.logits, ids[u])
                                     : NOT_A_NUMBER;
#pragma unroll
  for (int i = 0; i < 2 * kBins; i += kThreads) table[i + threadIdx.x] = 0;
  __syncthreads();
#pragma unroll
  for (int u = 0; u < kListedEach; ++u) {
    if (ids[u] >= 0 && !is_new(table, ids[u])) values[u] = -INF;
    best = max_nan(best, values[u]);
    if (ids[u] == row.plan.given) own = fmaxf(own, values[u]);
  }
  best = block_max(best), own = block_max(own);
  if (!(best > -INF)) return without_answer();
  if (best == INF) {
    int first = kIntMax;
#pragma unroll
    for (int u = 0; u < kListedEach; ++u) first = values[u] == INF ? min(first, ids[u]) : first;
    return with_certainty(block_min(first) == row.plan.given);
  }
  SoftmaxScale softmax(best, row.plan.scale);
  double mass = 0, depth = 0;
#pragma unroll
  for (int u = 0; u < kListedEach; ++u) {
    float weight = softmax(values[u]);
    mass += fixed_term(weight), depth += fixed_term(weight * depth_of(softmax, values[u]));
  }
  mass = block_total(mass), depth = block_total(depth);
  float log_mass = logf(float(mass)), entropy = Depths{mass, depth / mass}.entropy();
  return {softmax.log_prob(own, log_mass),
          {kList, row.plan.given, best, softmax.scale, log_mass, entropy, UNBOUNDED}};
}

// One whole warp: `scan` with `kMass`. Each tile's reference summary gets the sum of its weights
// times their depths.
INLINE void scan_with_depths(ScanRange range, Workspace* workspace) {
  const Row& row = shared().row;
  const Logit* logits = row.logits;
  LayerBits masks = row.active & kMaskLayers;
  float scale = row.plan.scale;
  int vocab = row.vocab;
  auto load = [&](int id) {
    BatchIds ids = batch_ids(id);
    bool whole = is_aligned(logits) & ((id | (kBatchIds - 1)) < vocab);
    return whole ? load_batch(logits, kIntMax, ids.of[0]) : load_ragged_batch(logits, vocab, ids);
  };
  if (range.id < 0) return;
  Batch batch = load(range.id);
#pragma unroll 1
  for (int id = range.id; id >= 0; id -= range.stride) {
    Batch next = {};
    if (id >= range.stride) next = load(id - range.stride);
    if (masks) {
      unsigned banned = banned_in(masks, batch_ids(id).of);
#pragma unroll
      for (int u = 0; u < kAhead; ++u) apply_mask(batch.of[u], banned >> 8 * u);
    }
    SoftmaxScale softmax(maxima_of(batch).tile, scale);
    float masses[kAhead], depths[kAhead] = {};
#pragma unroll
    for (int u = 0; u < kAhead; ++u) {
      Span span = unpack(batch.of[u]), weights = weigh(span, softmax);
      masses[u] = span_sum(weights);
#pragma unroll
      for (int j = 0; j < kSpan; ++j) depths[u] += weights.z[j] * depth_of(softmax, span.z[j]);
    }
    float mass = tile_sum(masses);
    record({softmax.top, mass}, id, workspace->sampled);
    record({mass, tile_sum(depths)}, id, workspace->reference);
    batch = next;
  }
}

// The whole block: the entropy of a view that nothing has narrowed, from the scan's sums.
INLINE float scanned_entropy(const Workspace* workspace, float mass) {
  SoftmaxScale softmax = view_softmax();
  OwnTiles sums(workspace->reference);
  float depth = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    float top = shared().tiles[own_tile(i)].top;
    if (top > -INF)
      depth += softmax(top) * (sums.of[i].mass + sums.of[i].top * depth_of(softmax, top));
  }
  return Depths{mass, block_sum(depth) / mass}.entropy();
}

// The whole block: the set on which top-p has measured its mass. This ends the view.
NOINLINE Bounds set_before_top_p(const Workspace* workspace) {
  const Row& row = shared().row;
  __syncthreads();
  open_view(row.logits, 0, row.plan.scale, kNothing, workspace->sampled);
  filter_early();
  Bounds bounds = {shared().kept.floor, {-INF, kIntMax}};
  if (row.plan.top_k && !row.plan.joint) bounds.last = find_rank(row.plan.top_k);
  return bounds;
}

// The whole block, after the scan.
INLINE Scored score_scanned(const Workspace* workspace) {
  const Shared& sh = shared();
  const Row& row = sh.row;
  Plan plan = row.plan;
  LayerBits masks = row.active & kMaskLayers;
  Choice choice = {{0, -1}, false};
  if (plan.top_k || plan.top_p < 1 || row.active & ~masks) {
    choice = choose(workspace);
  } else if (float top = open_view(row.logits, masks, plan.scale, kMass, workspace->sampled).value;
             top > -INF) {
    choice = top == INF ? Choice{best_token(), true} : Choice{{top, 0}, false};
  }
  if (choice.token.id < 0) return without_answer();
  if (choice.certain) return with_certainty(choice.token.id == plan.given);
  Token token = {value_in_view(plan.given), plan.given};
  float mass = sampled_mass(), log_mass = logf(mass);
  float entropy =
      sh.view.narrowed ? measure_depths(true).entropy() : scanned_entropy(workspace, mass);
  Kept kept = sh.kept;
  Scored scored = {log_prob_in_view(token, log_mass),
                   {masks ? kMask : kFilters,
                    token.id,
                    sh.view.top,
                    plan.scale,
                    log_mass,
                    entropy,
                    {kept.floor, kept.last}}};
  if (kept.clipped_id >= 0 && kept.clipped_value >= fmaxf(kept.floor, -kFloatMax)) {
    scored.policy.clipped = kept.clipped_weight / mass, scored.policy.top_p = plan.top_p;
    scored.policy.measured = set_before_top_p(workspace);
  }
  return scored;
}

// Thread 0, after `plan_sample`. With `listed`, the list stands for all the filters.
INLINE void plan_training(const TrainingArgs& args, long long index, long long token, bool listed) {
  Row& row = shared().row;
  row.logits = row.reference =
      static_cast<const Logit*>(args.logits) + offset_of(args.groups, index);
  row.plan.given = min(max(token, -1ll), (long long)args.vocab);
  if (row.plan.detail == kBestId) row.plan.detail = kNothing;  // the scan here records no ids
  if (!listed) return;
  row.plan.top_k = 0, row.plan.top_p = 1, row.active = kTokenBitmaskLayerBit;
  row.bitmask = static_cast<const unsigned*>(args.lists.masks) + index * (kTableWidth / 32);
  row.bitmask_words = kTableWidth / 32;
}

KERNEL score_for_training(const TrainingArgs args) {
  Row& row = shared().row;
  RowBlock place(args.blocks);
  long long index = place.index, token = 0;
  Cell cell(args, warp() == 0 ? min(lane(), int(kColumns) - 1) : 0, index);
  if (threadIdx.x == 0) row.vocab = args.vocab, row.tiles = (args.vocab + kTile - 1) / kTile;
  await_predecessor();
  if (warp() == 0) cell.load();
  int ids[kListedEach], highest = -1;
#pragma unroll 1
  for (int first = 0; first < args.lists.width; first += kMaxListed) {
#pragma unroll
    for (int u = 0; u < kListedEach; ++u)
      highest =
          max(highest, ids[u] = listed_id(args.lists, index, first + u * kThreads + threadIdx.x));
  }
  if (warp() == 0) {
    Cells cells = {cell.value()};
    token = cells.integer(kTokenColumn);
    plan_sample(args, index, cells);
  }
  if (args.lists.width) highest = ~block_min(~highest);
  if (threadIdx.x == 0) plan_training(args, index, token, highest >= 0);
  __syncthreads();

  Scored scored = {0, {kFlat, -1}};
  bool padding = row.plan.given < 0;
  bool valid = !row.skipped && max(row.plan.given, highest) < args.vocab;
  if (padding || !valid || (highest >= 0 && !args.lists.masks)) {
    if (place.block) return;
    if (!padding) scored = valid ? score_listed(ids) : without_answer();
  } else {
    Workspace* workspace = static_cast<Workspace*>(args.workspace) + index;
    scan_with_depths(ScanRange(args.vocab, place.block, args.blocks), workspace);
    if (threadIdx.x == 0) shared().first_bits = {};  // any draw will do
    if (!arrived_last(args, index)) return;
    scored = score_scanned(workspace);
  }
  if (threadIdx.x) return;
  if (scored.log_prob == -INF) scored.policy.token = -1;
  static_cast<float*>(args.log_probs)[index] = scored.log_prob;
  static_cast<float*>(args.entropy)[index] = scored.policy.entropy;
  policy_of(args.policies, index) = scored.policy;
}
