#include "core/layer.cuh"
#include "layers/common/words.cuh"

// Finishes a request whose output ends in a stop word.
struct StopWordsLayer : Layer {
  static INLINE int finish(const Row& row, int length) {
    const auto& state = row.state.stop_words;
    bool stops = false;
    if (length - row.prompt_length() > state.min_tokens) {
      find_words(row, row.tables().stop_words.words, state.count, length,
                 [&](int start) { stops |= start >= row.prompt_length(); });
    }
    return any_lane(stops) ? kStopWord : kNone;
  }
};
