// The log-prob and the rank of a given token, and the best tokens, from one read of its row.

#include "ops/operator.cuh"
#include "ops/policy.cuh"

constexpr unsigned kEachLogit = kPerWord == 2 ? 0x10001 : 1;

INLINE unsigned stored_bits(float value) {
  return kPerWord == 2 ? unsigned(to_logit(value)) : __float_as_uint(value);
}

// The stored form of the next logit above `value`; a NaN above +inf.
INLINE unsigned stored_above(float value) {
  unsigned bits = stored_bits(value + 0.f);
  return value < 0 ? bits - 1 : bits + 1;
}

// Counts the tokens that rank before a given one, but for those that tie with it in its own span.
struct RankCounter {
  unsigned value, above;  // whole words of them
  unsigned span_id;
  float count;  // exact, and cheaper to add to than an integer

  INLINE RankCounter(Token token, int count)
      : value(stored_bits(token.value) * kEachLogit),
        above(stored_above(token.value) * kEachLogit),
        span_id(token.id & -kSpan),
        count(count) {}

  // Any thread.
  INLINE void add(const Packed& packed, int id) {
    unsigned least = unsigned(id) < span_id ? value : above;
    if (kPerWord == 2 && kComparesPairs) {
      unsigned pair = count_pairs(packed.word, least);
      count += to_value(pair) + to_value(pair >> 16);
      return;
    }
    Span span = unpack(packed);
#pragma unroll
    for (int j = 0; j < kSpan; ++j) span.z[j] = span.z[j] >= to_value(least) ? 1.f : 0.f;
    count += span_sum(span);
  }
};

// One whole warp: summarises its share of the row as `scan` does, and counts on the way.
INLINE int scan_and_count(ScanRange range, Batch batch, Token token, int count,
                          Summary* summaries) {
  const Row& row = shared().row;
  RankCounter counter(token, count);
  scan_range<true>(row.logits, range, batch, 0, kMass, row.plan.scale, summaries, nullptr,
                   [&](const Packed& span, int id) { counter.add(span, id); });
  return counter.count;
}

// One whole warp: plans the row, and leaves its token in `Shared::drawn`: with the id -1 for
// padding, and `kIntMax` if it lies beyond the vocabulary. Lane j returns whether token j of that
// span ties with it and comes before it.
INLINE bool plan_score(const ScoreArgs& args, long long index, Cells cells) {
  long long id = cells.integer(kTokenColumn);
  float temperature = cells.real(kTemperatureColumn);
  bool known = id >= 0 && id < args.vocab;
  int neighbour = known ? min((int(id) & -kSpan) + lane(), int(id)) : 0;
  float z = load_value(row_logits(args, index), neighbour);
  Token token = {shuffle(z, kSpan - 1), known ? int(id) : id < 0 ? -1 : kIntMax};
  bool ties = neighbour < token.id && z == token.value;
  if (lane() != 0) return ties;
  Row& row = shared().row;
  row.skipped = !is_within(temperature, kFloatMax);
  row.plan = plain_plan(0, 0);
  if (temperature > 0) row.plan.temperature = fmaxf(temperature, kTiny);
  complete_plan(row, false);
  shared().drawn = token;
  return ties;
}

KERNEL score(const ScoreArgs args) {
  const Row& row = shared().row;
  RowBlock place(args.blocks);
  long long index = place.index;
  ScanRange range(args.vocab, place.block, args.blocks);
  bool ties = false;
  auto plan = [&](Cells cells) { ties = plan_score(args, index, cells) && place.block == 0; };
  Batch batch = open_row(args, index, range, plan);
  Token token = shared().drawn;
  bool known = token.id >= 0 && token.id < args.vocab;
  Workspace* workspace = static_cast<Workspace*>(args.workspace) + index;
  int* counts = reinterpret_cast<int*>(workspace->reference);  // one for each block
  int before = block_sum(scan_and_count(range, batch, token, ties, workspace->sampled));
  if (threadIdx.x == 0) counts[place.block] = before;
  if (!arrived_last(args, index)) return;

  if (args.blocks > 1 && warp() == 0) {
    before = 0;
#pragma unroll 1
    for (int block = lane(); block < args.blocks; block += 32) before += counts[block];
    before = warp_count(before);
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
  if (threadIdx.x == 0) {
    if (!(known && healthy)) log_prob = token.id < 0 ? 0 : NOT_A_NUMBER;
    static_cast<float*>(args.log_probs)[index] = log_prob;
    static_cast<long long*>(args.ranks)[index] = known && healthy ? before + 1 : 0;
    if (!args.policies) return;
    Source source = log_prob != log_prob ? kNoAnswer : !known || best == INF ? kFlat : kFilters;
    float log_mass = source == kFilters ? logf(posted_mass()) : 0;
    policy_of(args.policies, index) = {source,   token.id, best,     row.plan.scale,
                                       log_mass, 0,        UNBOUNDED};
  }
}
