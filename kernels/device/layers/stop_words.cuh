#include "core/layer.cuh"
#include "layers/common/words.cuh"

// Finishes a request whose output ends in a stop word.
struct StopWordsLayer : Layer {
  static INLINE int finish(const Row& row, int length) {
    const auto& state = row.state.stop_words;
    if (length - row.prompt_length() <= state.min_tokens) return kNone;
    int start = latest_start(row.tables().stop_words.words, state.count, length);
    return start >= row.prompt_length() ? kStopWord : kNone;
  }
};
