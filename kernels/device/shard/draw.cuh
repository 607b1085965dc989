// The draw of draw.cuh across ranks: the inverse CDF first chooses a rank, which then draws from
// its own tokens. The whole block calls every function here.

#include "shard/search.cuh"

// How many of its best tokens a rank puts in its summary. Most nuclei lie among the first few.
INLINE int num_top_tokens() {
  const Row& row = shared().row;
  if (row.plan.top_k) return row.plan.top_k <= kMaxShardCandidates ? row.plan.top_k : 0;
  return row.plan.top_p < 1 && !(row.active & kEarlyLayers) ? kNucleusCandidates : 0;
}

INLINE void post_summary(const Workspace* workspace, Message<ShardSummary> message,
                         Progress& progress) {
  const Plan& plan = shared().row.plan;
  Token best = open_local_view(workspace, plan.detail);
  ShardSummary summary = {best.value, best.id};
  if (plan.top_k == 1 || best.value == INF) {
    if (plan.detail != kBestId && best.value > -INF) summary.best = best_token().id;
  } else if (best.value == best.value) {
    if (plan.detail == kMass) summary.mass = kept_mass();
    if (int k = num_top_tokens()) post_best(k, message.my_tokens());
    if (plan.top_k > kMaxShardCandidates) {
      begin_search(progress, kCounts, plan.top_k, bound_rank(plan.top_k));
      post_counts(progress, reinterpret_cast<unsigned*>(message.my_tokens()));
    }
  }
  if (threadIdx.x == 0) message.mine() = summary;
}

// Any thread: a rank's mass before any filter.
INLINE float summary_mass(const ShardSummary& summary, float top) {
  return summary.mass * SoftmaxScale(top, shared().row.plan.scale)(summary.top);
}

// How many of the first n candidates have at least this value.
NOINLINE int count_candidates(int n, float floor) {
  return block_sum(int(threadIdx.x < n && shared().candidates.token[threadIdx.x].value >= floor));
}

// Filters the n merged tokens of a row with a small k, and draws from them.
INLINE void draw_merged(int n, const Workspace* workspace, Progress& progress) {
  Shared& sh = shared();
  if (sh.row.active & (kEarlyLayers | kLateLayers)) open_shard_view(workspace, progress.top);
  if (sh.row.active & kEarlyLayers) n = count_candidates(n, sh.kept.floor);
  float clipped = 0;
  if (sh.row.plan.top_p < 1) {
    Found last = cut_candidates(n);
    n = last.index + 1;
    clipped = clipped_weight(last.target, last.term, n == 1);
  }
  if (n == 0) return;
  progress.way = kCandidates;
  progress.last = sh.candidates.token[n - 1];
  progress.clipped = clipped;
  if (sh.row.active & kLateLayers) {
    keep_through(progress.last, clipped);
    filter_late();
    if (clipped > 0 && sh.kept.clipped_value < sh.kept.floor) --n, clipped = 0;
    n = count_candidates(n, sh.kept.floor);
  }
  order_candidates(n);
  __syncthreads();
  progress.token = draw_candidate(n, n, clipped, uniform(row_random(kDraw).first));
}

// Cuts a nucleus within the n merged tokens, or else starts the search for its end.
INLINE void cut_merged(int n, double mass, Progress& progress) {
  const auto& candidates = shared().candidates;
  double target = top_p_share() * mass;
  Found found = block_find(candidates.weight, 1, n, 0, target, true);
  if (found.total < target) {
    SoftmaxScale softmax(progress.top, shared().row.plan.scale);
    float floor = softmax.value_at(0.5f * float(mass - target) / shared().row.vocab);
    return begin_search(progress, kMasses, target * kFixedOne, floor);
  }
  progress.last = candidates.token[found.index];
  progress.ties = found.index + 1 - count_candidates(n, nextafterf(progress.last.value, INF));
  progress.clipped = clipped_weight(target - found.before, found.term, found.index == 0);
  progress.awaits = kKeptMasses;
}

// Decides the row's way. A row that has its token goes on only to report log-probs.
INLINE void read_summaries(const ShardArgs& args, const Workspace* workspace, Progress& progress) {
  const Row& row = shared().row;
  const Plan& plan = row.plan;
  Message<ShardSummary> message = summaries(args, blockIdx.x);
  Token best = {-INF, -1};
#pragma unroll 1
  for (int rank = 0; rank < args.ranks; ++rank) {
    ShardSummary summary = message.from(rank);
    if (summary.top > best.value) best.id = summary.best;
    best.value = max_nan(best.value, summary.top);
  }
  progress.top = best.value;
  progress.awaits = kCommit;
  if (!(best.value > -INF)) return;
  if (plan.top_k == 1 || best.value == INF) {
    progress.token = best;
  } else if (int k = num_top_tokens()) {
    int n =
        merge_best(message.tokens_from(0), message.stride, args.ranks, k, {best.value, plan.scale});
    if (plan.top_k) {
      draw_merged(n, workspace, progress);
    } else {
      double mass = 0;
#pragma unroll 1
      for (int rank = 0; rank < args.ranks; ++rank)
        mass += summary_mass(message.from(rank), best.value);
      progress.way = kCut;
      cut_merged(n, mass, progress);
    }
  } else if (plan.top_k) {
    progress.way = kCut;
    progress.awaits = kCounts;  // the summaries were its first round
  } else if (row.active & (kEarlyLayers | kLateLayers)) {
    progress.way = kCut;
    end_top_k(progress);
  } else {
    progress.way = kPlain;
    progress.awaits = kPicks;
  }
  if (progress.token.id >= 0 && plan.logprobs >= 0) progress.awaits = kPicks;
}

// Counts the view's tokens that have `value`, and prepares `find_tied`.
NOINLINE int count_ties(float value) {
  probe({value, value, 0}, value, Ranking{});
  return mass_of_tiles(-INF);  // `probe` has put the counts there, and floats hold them exactly
}

INLINE void post_kept_mass(Message<ShardMass> message, Progress& progress) {
  ShardMass part = {};
  float value = progress.last.value;
  if (tries_rejection(shared().row)) part.uncut = kept_mass();
  if (progress.ties) {
    part.ties = count_ties(value);
    keep_through({value, -1});
  }
  filter_late();
  part.above = kept_mass();
  if (threadIdx.x == 0) message.mine() = part;

  SoftmaxScale softmax = view_softmax();
  float floor = shared().kept.floor, clipped = progress.clipped;
  progress.last_weight = progress.tie_weight = value >= floor ? softmax(value) : 0;
  if (clipped > 0)
    progress.last_weight = fminf(softmax.value_at(clipped), value) >= floor ? clipped : 0;
}

// The ties that a cut keeps go to the lowest ranks, which have the lowest ids.
struct Ties {
  int kept;
  bool has_last;
};

// Any thread.
INLINE Ties ties_of(int rank, const ShardArgs& args, const Progress& progress) {
  int before = 0, all = 0;
#pragma unroll 1
  for (int other = 0; other < args.ranks; ++other) {
    int ties = kept_masses(args).from(other).ties;
    before += other < rank ? ties : 0;
    all += ties;
  }
  int left = min(progress.ties, all) - before, own = kept_masses(args).from(rank).ties;
  return {max(min(left, own), 0), left > 0 && left <= own};
}

// Where the cut falls among this rank's tokens. The id is a token's only on the rank that holds
// the last one.
INLINE Token local_cut(const ShardArgs& args, const Workspace* workspace,
                       const Progress& progress) {
  Ties ties = ties_of(args.rank, args, progress);
  float value = progress.last.value;
  bool keeps_all = ties.kept == kept_masses(args).from(args.rank).ties && progress.clipped == 0;
  if (!ties.has_last || keeps_all) return {value, ties.kept ? kIntMax : -1};
  open_shard_view(workspace, progress.top);
  count_ties(value);
  return find_tied(ties.kept - 1, value, Ranking{});
}

// Sets `Shard::masses`, for the rejection attempts or for the last draw.
INLINE void weigh_ranks(const ShardArgs& args, const Progress& progress, bool uncut) {
#pragma unroll 1
  for (int rank = threadIdx.x; rank < args.ranks; rank += kThreads) {
    float mass;
    if (progress.way == kPlain) {
      mass = summary_mass(summaries(args, blockIdx.x).from(rank), progress.top);
    } else if (uncut) {
      mass = kept_masses(args).from(rank).uncut;
    } else {
      Ties ties = ties_of(rank, args, progress);
      mass = kept_masses(args).from(rank).above;
      if (ties.kept > ties.has_last) mass += (ties.kept - ties.has_last) * progress.tie_weight;
      if (ties.has_last) mass += progress.last_weight;
    }
    // `draw_kept` counts in units of 2^-42, and must find something in the rank that is chosen.
    shard().masses[rank] = mass >= kMaxTiles * 0x1p-42f ? mass : 0;
  }
  __syncthreads();
}

// Draws from the view if `u` falls to this rank. Otherwise the id is -1.
NOINLINE Token draw_if_mine(int rank, int ranks, double u) {
  Found owner = block_find(shard().masses, 1, ranks, u, 0, false);
  if (owner.index != rank) return {0, -1};
  return draw_kept((owner.target - owner.before) / owner.term).token;
}

// Makes the draws that fall to this rank, up to the first that counts. `last` is the local cut,
// and the view has not been cut yet. Since the cut is known, it alone decides on an attempt.
INLINE void attempt_own(const ShardArgs& args, const Progress& progress, Token last,
                        ShardPick& pick) {
  weigh_ranks(args, progress, true);
#pragma unroll 1
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    RandomBits bits = row_random(kTopPAttempt, attempt);
    Token token = draw_if_mine(args.rank, args.ranks, uniform(bits.first));
    if (token.id < 0 || !ranks_within(token.value, token.id, last)) continue;
    if (token.id == last.id && progress.clipped > 0 &&
        uniform(bits.second) * view_softmax()(token.value) >= progress.clipped)
      continue;
    pick.attempt = attempt;
    set_token(pick, token);
    return;
  }
}

// This rank's candidate for the row's token. With "sampled" log-probs, the view ends up narrowed
// to this rank's part of the final distribution.
INLINE ShardPick pick_token(const ShardArgs& args, const Workspace* workspace,
                            const Progress& progress) {
  ShardPick pick = {owns(progress.token.id) ? 0 : kIntMax, progress.token.value, progress.token.id};
  bool draws = progress.way >= kPlain, needs_final = shared().row.plan.needs_final;
  if (!draws && !(progress.way == kCandidates && needs_final)) return pick;
  Token last = progress.ties ? local_cut(args, workspace, progress) : progress.last;
  open_shard_view(workspace, progress.top);
  if (tries_rejection(shared().row)) attempt_own(args, progress, last, pick);
  if (progress.ties || !draws) keep_through(last, owns(last.id) ? progress.clipped : 0);
  filter_late();
  if (draws && pick.attempt == kIntMax) {
    weigh_ranks(args, progress, false);
    set_token(pick, draw_if_mine(args.rank, args.ranks, uniform(row_random(kDraw).first)));
    if (pick.id >= 0) pick.attempt = kAttempts;
  }
  return pick;
}

// Any thread: the pick that counts.
INLINE Token read_picks(const ShardArgs& args) {
  ShardPick first = {kIntMax, 0, -1};
#pragma unroll 1
  for (int rank = 0; rank < args.ranks; ++rank)
    if (picks(args).from(rank).attempt < first.attempt) first = picks(args).from(rank);
  return token_of(first);
}
