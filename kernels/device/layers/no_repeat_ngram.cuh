#include "core/layer.cuh"
#include "layers/common/bans.cuh"
#include "layers/common/hash.cuh"
#include "layers/common/words.cuh"

// Bans each token that has followed the sequence's last n - 1 tokens before.
struct NoRepeatNgramLayer : Layer {
  static INLINE bool applies(const Row& row) { return row.state.no_repeat_ngram.marks; }

  static INLINE unsigned banned(const Row& row, int id) {
    return read_bans(row.tables().no_repeat_ngram.bits, row.state.no_repeat_ngram.marks, id);
  }

  // Up to this many tokens of context are compared at every position.
  static constexpr int kShort = 16;

  // One whole warp: the hash of the n tokens up to `last`, given each lane's base^lane.
  static NOINLINE unsigned hash_back(const int* last, int n, unsigned power, unsigned stride) {
    unsigned sum = 0;
#pragma unroll 1
    for (int j = lane(); j < n; j += 32, power = times(power, stride))
      sum = times(last[-j] + 1, power, sum);
    return warp_sum(Fixed(sum)) % kPrime;
  }

  // One whole warp: the bans of its share of the positions, for a longer context.
  //
  // A rolling hash rules most positions out. The others are compared, unless their token is banned
  // already. Few are left: overlapping repeats are periodic, and so go on with the same token.
  static NOINLINE void ban_by_hash(int length, int context) {
    Row& row = shared().row;
    const int* tokens = row.tokens();
    int* bits = row.tables().no_repeat_ngram.bits;
    int share = (length - context + kWarps - 1) / kWarps, top = length - 1 - warp() * share;
    int bottom = max(top - share + 1, context);
    if (top < bottom) return;
    unsigned base = secret_base(tokens), far = power_of(base, context);
    unsigned power = power_of(base, lane()), stride = power_of(base, 32);
    unsigned wanted = hash_back(tokens + length - 1, context, power, stride);
    Fixed hash = hash_back(tokens + top - 1, context, power, stride);
#pragma unroll 1
    for (; top >= bottom; top -= 32, power = times(power, stride)) {
      int position = top - lane();
      Fixed change = 0;
      if (position > bottom) {
        unsigned leaving = kPrime - (tokens[position - 1] + 1);
        change = times(times(tokens[position - 1 - context] + 1, far, leaving), power);
      }
      Fixed through = hash + warp_inclusive_sum(change);
      hash = shuffle(through, 31);
      bool alike = (through - change) % kPrime == times(wanted, power);
      int token = position >= bottom && alike ? tokens[position] : -1;
      if (token >= 0 && static_cast<volatile int*>(bits)[token / 32] >> token % 32 & 1) token = -1;
#pragma unroll 1
      while (unsigned votes = ballot(token >= 0)) {
        int owner = __ffs(votes) - 1, next = shuffle(token, owner);
        bool same = same_tokens(tokens + top - owner, tokens + length, context);
        if (same & (lane() == owner)) add_ban(bits, row.state.no_repeat_ngram.marks, token);
        if (same ? token == next : lane() == owner) token = -1;
      }
    }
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
    if (context > kShort) return ban_by_hash(length, context);
#pragma unroll 1
    for (int position = context + threadIdx.x; position < length; position += kThreads) {
      int back = 1;
      while (back <= context && same_token(tokens[position - back], tokens[length - back])) ++back;
      if (back > context && tokens[position] >= 0) add_ban(bits, state.marks, tokens[position]);
    }
  }

  static INLINE void observe(Row&, int from, int to) { renew(to); }
};
