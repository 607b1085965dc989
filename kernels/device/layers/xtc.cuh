#include "core/layer.cuh"
#include "select/draw.cuh"

// XTC: by chance, removes all but the last of the tokens that reach a threshold.
struct XtcLayer : Layer {
  // The whole block: the kept token that ranks last among those that reach `floor`. Its id is -1
  // unless there are several. Few tiles hold any, so they are read in the plainest way.
  static INLINE Token last_reaching(float floor) {
    Token last = {INF, -1};
    int tiles = queue_tiles(floor), count = 0;
#pragma unroll 1
    for (int i = warp(); i < tiles; i += kWarps) {
      int id = span_id(shared().tile_queue[i]);
      Span span = read_span(id);
#pragma unroll
      for (int j = 0; j < kSpan; ++j) {
        bool reaches = span.z[j] >= floor;
        count += reaches;
        if (reaches & !ranks_within(span.z[j], id + j, last)) last = {span.z[j], id + j};
      }
    }
    if (block_sum(count) < 2) return {INF, -1};
    float value = block_min(last.value);
    return {value, -block_min(last.value == value ? -last.id : 1)};
  }

  static NOINLINE void filter(const Row&) {
    const auto& state = shared().row.state.xtc;
    if (uniform(row_random(kXtc).first) >= state.probability) return;
    float least = state.threshold * float(kept_mass());
    if (least > 1) return;  // at a tiny temperature, its value would round to the best one
    Token first = last_reaching(fmaxf(view_softmax().value_at(least), -kFloatMax));
    if (first.id < 0) return;
    float weight = view_softmax()(first.value);
    narrow([&](Kept& kept) {
      // Weights start from 1 again, or those of a very unlikely rest would all be 0.
      kept.first = first;
      kept.clipped_weight = __fdividef(kept.clipped_weight, weight);
      shared().view.top = first.value;
    });
  }
};
