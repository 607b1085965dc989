// XTC: by chance, removes all but the last of the tokens that reach a threshold.
struct XtcLayer : Layer {
  // The whole block.
  static NOINLINE void exclude_top(float threshold) {
    float floor = fmaxf(view_weigher().value_at(threshold * kept_mass()), -kFloatMax);
    Token last = {INF, -1};
    int count = 0;
    visit_listed(0, list_tiles(floor), [&](const Span& span, int id) {
#pragma unroll
      for (int j = 0; j < kSpan; ++j) {
        count += span.z[j] >= floor;
        if (span.z[j] >= floor && span.z[j] <= last.value) last = {span.z[j], id + j};
      }
    });
    if (block_sum(count) < 2) return;
    float value = block_min(last.value);
    Token first = {value, -block_min(last.value == value ? -last.id : 1)};
    float weight = view_weigher()(value);
    narrow([&](Kept& kept) {
      // Weights start from 1 again, or those of a very unlikely rest would all be 0.
      kept.first = first;
      kept.clipped_weight = __fdividef(kept.clipped_weight, weight);
      shared().view.top = value;
    });
  }

  static INLINE void filter(const Row& row) {
    const auto& state = row.state.xtc;
    if (uniform(row_random(kXtc).first) < state.probability) exclude_top(state.threshold);
  }
};
