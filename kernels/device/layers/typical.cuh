#include "core/layer.cuh"
#include "layers/common/depths.cuh"
#include "select/rank.cuh"

// Typical sampling. A token's surprise is as far from the entropy as its level is from the mean
// level, so the kept tokens are those in a band of values around that mean.
struct TypicalLayer : Layer {
  static INLINE float value_of(float level) { return kFromProbs ? exp2f(level) : level; }

  static NOINLINE void filter(const Row&) {
    float p = shared().row.state.typical.p;
    Depths depths = measure_depths(true);
    SoftmaxScale softmax = view_softmax();
    auto level_at = [&](float depth) {
      return softmax.top_level - __fdividef(depth, softmax.scale);
    };
    Ranking ranking = {true, level_at(depths.mean)};
    if (kShortlistSize && !shared().view.shortlisted) make_shortlist(0, (1 - p) * depths.total);
    Token last = cut_shortlist(p * depths.total, true, ranking).token;
    float lowest = value_of(ranking.centre + ranking.score(last.value));
    if (last.id < 0 || !(shortlist_is_whole() || lowest > shared().shortlist.floor)) {
      // Down to this depth lies more than p of the mass (by Markov's inequality), and all that is
      // deeper is further from the mean than the best token is.
      float reach =
          1.01f * fmaxf(sqrtf(__fdividef(depths.mean_square, 1 - p)), 2 * float(depths.mean));
      float floor = fminf(value_of(level_at(reach + 0.01f)), softmax.top);
      last = find_cut(p * depths.total, true, floor, ranking).token;
    }
    if (last.id < 0) return;
    float radius = -ranking.score(last.value);
    raise_floor(fminf(value_of(ranking.centre - radius), last.value));
    keep_from({fmaxf(value_of(ranking.centre + radius), last.value), 0});
  }
};
