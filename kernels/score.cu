// The log-prob and the rank of a given token, and the best tokens, from one read of its row.

// Counts the tokens that rank before a given one, but for those that tie with it in its own span.
struct RankCounter {
  float value, above;  // `above` is the next float; nothing is above +inf
  unsigned span_id;
  int count;

  INLINE explicit RankCounter(Token token)
      : value(token.value),
        above(value == INF ? __int_as_float(kIntMax) : nextafterf(value, INF)),
        span_id(token.id & -kSpan),
        count(0) {}

  // Any thread.
  INLINE void add(const Span& span, int id) {
    float least = unsigned(id) < span_id ? value : above;
#pragma unroll
    for (int j = 0; j < kSpan; ++j) count += span.z[j] >= least;
  }
};

// One whole warp: summarises its share of the row as `scan` does, and counts on the way.
INLINE int scan_and_count(Share share, Batch batch, Token token, Summary* summaries) {
  const Row& row = shared().row;
  RankCounter counter(token);
  scan_share(row.logits, share, batch, 0, kMass, row.plan.scale, summaries, nullptr,
             [&](const Span& span, int id) { counter.add(span, id); });
  return counter.count;
}

// One whole warp: plans the row, and leaves its token in `Shared::drawn`: with the id -1 for
// padding, and `kIntMax` if it lies beyond the vocabulary.
INLINE void plan_score(const ScoreArgs& args, long long index, Cells cells) {
  long long id = cells.integer(kTokenColumn);
  float temperature = cells.real(kTemperatureColumn);
  if (lane() != 0) return;
  Row& row = shared().row;
  Token token = {0, id < 0 ? -1 : kIntMax};
  if (id >= 0 && id < args.vocab) token = {load_value(row_logits(args, index), id), int(id)};
  row.skipped = !is_within(temperature, kFloatMax);
  row.plan = plain_plan(0, 0);
  if (temperature > 0) row.plan.temperature = fmaxf(temperature, TINY);
  complete_plan(row, false);
  shared().drawn = token;
}

KERNEL score(const ScoreArgs args) {
  const Row& row = shared().row;
  RowPart part(args.blocks);
  long long index = part.index;
  Share share(args.vocab, part.block, args.blocks);
  Batch batch = open_row(args, index, share, [&](Cells cells) { plan_score(args, index, cells); });
  Token token = shared().drawn;
  bool known = token.id >= 0 && token.id < args.vocab;
  Workspace* workspace = static_cast<Workspace*>(args.workspace) + index;
  int* counts = reinterpret_cast<int*>(workspace->reference);  // one for each block
  int before = scan_and_count(share, batch, token, workspace->sampled);
  int neighbour = (token.id & -kSpan) + threadIdx.x;
  if (known && part.block == 0 && threadIdx.x < token.id % kSpan)
    before += load_value(row.logits, neighbour) == token.value;
  before = block_sum(before);
  if (threadIdx.x == 0) counts[part.block] = before;
  if (!arrived_last(args, index)) return;

  int rank = 0;
  if (warp() == 0) {
#pragma unroll 1
    for (int block = lane(); block < args.blocks; block += 32) rank += counts[block];
  }
  float best = open_view(row.logits, 0, row.plan.scale, kMass, workspace->sampled).value;
  bool healthy = best > -INF && !row.skipped;
  TopOutput top = top_output(args, index);
  float log_prob = 0;
  if (healthy) {
    log_prob = score_view(known ? token : Token{best, kIntMax}, args.logprobs, top);
  } else {
    top.clear_from(0);
  }
  if (warp() == 0) rank = 1 + __reduce_add_sync(kAllLanes, rank);
  if (threadIdx.x == 0) {
    if (!(known && healthy)) rank = 0, log_prob = token.id < 0 ? 0 : __int_as_float(kIntMax);
    static_cast<float*>(args.log_probs)[index] = log_prob;
    static_cast<long long*>(args.ranks)[index] = rank;
  }
}
