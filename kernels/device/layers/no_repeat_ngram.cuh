#include "core/layer.cuh"
#include "layers/common/bans.cuh"

// Bans each token that has followed the sequence's last n - 1 tokens before.
struct NoRepeatNgramLayer : Layer {
  static INLINE bool applies(const Row& row) { return row.state.no_repeat_ngram.marks; }

  static INLINE unsigned banned(const Row& row, int id) {
    return read_bans(row.tables().no_repeat_ngram.bits, row.state.no_repeat_ngram.marks, id);
  }

  // The whole block: replaces the bans with those that follow `length` tokens.
  static NOINLINE void renew(int length) {
    Row& row = shared().row;
    auto& state = row.state.no_repeat_ngram;
    int* bits = row.tables().no_repeat_ngram.bits;
    constexpr int kPerQuad = 8 * sizeof(uint4);
#pragma unroll 1
    for (int id = threadIdx.x * kPerQuad; id < kTableWidth; id += kThreads * kPerQuad)
      if (state.marks & mark_of(id)) reinterpret_cast<uint4*>(bits)[id / kPerQuad] = {0, 0, 0, 0};
    publish(state.marks, 0);
    const int* tokens = row.tokens();
    int context = state.size - 1;
    if (context >= length) return;
#pragma unroll 1
    for (int position = context + threadIdx.x; position < length; position += kThreads) {
      int back = 1;
      while (back <= context && same_token(tokens[position - back], tokens[length - back])) ++back;
      if (back > context && tokens[position] >= 0) add_ban(bits, state.marks, tokens[position]);
    }
  }

  static INLINE void observe(Row&, int from, int to) { renew(to); }
};
