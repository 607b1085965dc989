#include "core/layer.cuh"
#include "layers/common/bans.cuh"
#include "layers/common/words.cuh"

// Bans the last token of each bad word whose other tokens end the sequence.
struct BadWordsLayer : Layer {
  static INLINE bool applies(const Row& row) { return row.state.bad_words.marks; }

  static INLINE unsigned banned(const Row& row, int id) {
    return read_bans(row.tables().bad_words.bits, row.state.bad_words.marks, id);
  }

  static INLINE void reset(Row& row) { clear_table(row.tables().bad_words.bits); }

  // The whole block: replaces the bans with those that follow `length` tokens.
  static NOINLINE void renew(int length) {
    Row& row = shared().row;
    auto& state = row.state.bad_words;
    auto& tables = row.tables().bad_words;
#pragma unroll 1
    for (int i = threadIdx.x; i < state.count && state.marks; i += kThreads)
      if (int token = ~tables.words[i]; token >= 0) tables.bits[token / 32] = 0;
    publish(state.marks, 0);
    int first = state.in_output ? row.prompt_length() : 0;  // where a word may start
    find_word_endings(row, tables.words, state.count, length, [&](int head, int start) {
      if (start >= first) add_ban(tables.bits, state.marks, ~tables.words[head]);
    });
  }

  static INLINE void observe(Row& row, int from, int to) {
    if (from == 0 || row.state.bad_words.has_phrases) renew(to);
  }
};
