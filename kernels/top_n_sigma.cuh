// Keeps the logits within n standard deviations of the best. The sums are doubles, since a model
// may stand for "never" with a finite logit whose square no float holds.
struct TopNSigmaLayer : Layer {
  // The whole block: the standard deviation of the kept tokens' values.
  static NOINLINE double deviation() {
    double top = shared().view.top, sum = 0, squares = 0;
    int count = 0;
    visit_listed(0, list_tiles(-INF), [&](const Span& span, int) {
#pragma unroll
      for (int j = 0; j < kSpan; ++j) {
        if (span.z[j] == -INF) continue;
        double depth = top - span.z[j];
        sum += depth, squares += depth * depth, ++count;
      }
    });
    double share = 1.0 / block_sum(count), mean = block_sum(sum) * share;
    return sqrt(fmax(block_sum(squares) * share - mean * mean, 0.0));
  }

  static INLINE void filter(const Row& row) {
    raise_floor(shared().view.top - row.state.top_n_sigma.n * deviation());
  }
};
