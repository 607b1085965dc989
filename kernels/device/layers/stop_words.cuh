#include "core/layer.cuh"
#include "layers/common/sieve.cuh"

// Finishes a request whose output ends in a stop word.
struct StopWordsLayer : Layer {
  static INLINE void prepare_finish(const Row& row, int from, int to) {
    sift_for_words(row.tables().stop_words.words, row.state.stop_words.count, row.prompt_length(),
                   from, to);
  }

  static INLINE int finish(const Row& row, int length) {
    const auto& state = row.state.stop_words;
    if (length - row.prompt_length() <= state.min_tokens || !passes(0, length)) return kNone;
    int start = latest_start(row.tables().stop_words.words, state.count, length);
    return start >= row.prompt_length() ? kStopWord : kNone;
  }
};
