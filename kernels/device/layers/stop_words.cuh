#include "core/layer.cuh"
#include "layers/common/words.cuh"

// Finishes a request whose output ends in a stop word.
struct StopWordsLayer : Layer {
  // One whole warp.
  static NOINLINE int ends_in_word(int length) {
    const Row& row = shared().row;
    int count = row.state.stop_words.count;
    bool stops = false;
    find_words(row, row.tables().stop_words.words, count, 0, count, length, false,
               [&](int, int start) { stops |= start >= row.prompt_length(); });
    return any_lane(stops);
  }

  static INLINE int finish(const Row& row, int length) {
    bool may_stop = length - row.prompt_length() > row.state.stop_words.min_tokens;
    return may_stop && ends_in_word(length) ? kStopWord : kNone;
  }
};
