// Finds the cuts of a large k and of top-p across ranks: a radix search for a value, one byte for
// each exchange of histograms. The sums are integers, so all ranks take the same turns. Ties at
// the cut are only counted; which rank holds the last one is settled later. The whole block calls
// every function here.

#include "shard/messages.cuh"

constexpr int kFirstShift = 24;
static_assert(kRadix == 1 << 8 && kRadix <= kThreads);

INLINE void begin_search(Progress& progress, int exchange, double target, float floor) {
  progress.awaits = exchange;
  progress.high = order_key(INF);
  progress.shift = kFirstShift;
  progress.target = target;
  progress.floor = floor;
}

INLINE Binning search_binning(const Progress& progress) {
  long long low = progress.high - ((long long)kRadix << progress.shift) + 1;
  float worst = from_order_key(max(low, (long long)order_key(-kFloatMax)));
  return {from_order_key(progress.high), fmaxf(worst, progress.floor), progress.shift};
}

// How many low bits of the row's values are 0. `Needs.rounds` counts the rounds by the same rule.
INLINE int empty_bits() {
  if (shared().row.active & kEditingLayers & ~kMaskLayers) return 0;
  return kDtype == kBFloat16 ? 16 : kDtype == kFloat16 ? 8 : 0;
}

// Fills the histogram of the search's next round from the view.
INLINE void fill_round(const Progress& progress, bool by_mass) {
  Binning binning = search_binning(progress);
  fill_histogram(binning.worst, by_mass, Ranking{}, binning);
}

INLINE void post_counts(const Progress& progress, unsigned* counts) {
  fill_round(progress, false);
  if (int b = threadIdx.x; b < kRadix) counts[b] = shared().histogram.low[b];
}

// After top-k, the view leaves out the ties at its cut, and rank 0 adds the mass of the kept ones.
INLINE void post_masses(const Progress& progress, int rank, Fixed* masses) {
  if (progress.ties) keep_through({progress.last.value, -1});
  fill_round(progress, true);
  Binning binning = search_binning(progress);
  float value = progress.last.value;
  int tie_bin =
      rank == 0 && progress.ties && binning.covers(value) ? binning.by_bits(value) : kRadix;
  const auto& histogram = shared().histogram;
  if (int b = threadIdx.x; b < kRadix) {
    Fixed mass = Fixed(histogram.high[b]) << 32 | histogram.low[b];
    if (b == tie_bin) mass += progress.ties * __float2ull_rn(view_softmax()(value) * kFixedOne);
    masses[b] = mass;
  }
}

// Goes on to top-p, if the row has it. The first round will tell its target.
INLINE void end_top_k(Progress& progress) {
  progress.awaits = kKeptMasses;
  if (shared().row.plan.top_p < 1) begin_search(progress, kMasses, 0, -INF);
}

// The search for a mass has come down to the tokens that have `value`.
INLINE void end_top_p(Progress& progress, float value) {
  double each = SoftmaxScale(progress.top, shared().row.plan.scale)(value);
  double target = progress.target / kFixedOne;
  bool at_k = progress.ties && value == progress.last.value;
  int ties = fmin(ceil(target / each), double(at_k ? progress.ties : kTableWidth));
  progress.clipped =
      clipped_weight(target - (ties - 1) * each, each, ties == 1 && value == progress.top);
  progress.last.value = value;
  progress.ties = ties;
  progress.awaits = kKeptMasses;
}

// Narrows the search to one bin of the histogram that the ranks have summed.
INLINE void read_round(const ShardArgs& args, Progress& progress) {
  bool by_mass = progress.awaits == kMasses;
  long long start = blockIdx.x * (long long)kRadix;
  auto term = [&](int b) -> double {
    if (by_mass) return static_cast<const long long*>(args.masses)[start + b];
    if (progress.shift < kFirstShift) return static_cast<const unsigned*>(args.counts)[start + b];
    unsigned count = 0;
#pragma unroll 1
    for (int rank = 0; rank < args.ranks; ++rank)
      count += reinterpret_cast<const unsigned*>(summaries(args, blockIdx.x).tokens_from(rank))[b];
    return count;
  };
  if (warp() == 0) {
    double share = progress.target == 0 ? top_p_share() : 0;
    Found found = warp_find(kRadix, term, share, progress.target, true);
    if (lane() == 0) shared().found = found;
  }
  Found bin = share_found();
  if (!by_mass && bin.total < progress.target) return end_top_k(progress);  // fewer than k are left
  progress.target = bin.target - bin.before;
  progress.high -= (long long)max(bin.index, 0) << progress.shift;
  if (progress.shift > empty_bits()) {
    progress.shift -= 8;
    return;
  }
  // A bin ends at a key whose low bits are 0, and in the key of a negative value they are 1.
  float value = from_order_key(progress.high - (progress.shift && progress.high < 0));
  if (by_mass) return end_top_p(progress, value);
  progress.last.value = value;
  progress.ties = progress.target;
  end_top_k(progress);
}
