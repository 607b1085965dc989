#include "core/layer.cuh"
#include "layers/common/repeat_penalty.cuh"
#include "scan/spans.cuh"

// The repetition, presence and frequency penalties.
//
// Each token has a 16-bit entry: the top bit says that it is in the prompt, and the rest counts it.
// A count stops at `kMaxCount` and goes on in a short list, since few tokens can get that far.
// One bit per span marks where there are entries, so that the scan loads no others.
//
// A window forgets a token for each that it gains. A token of the prompt stays in it until its last
// place there has left, and those places have a bit in `last_in_prompt`.
struct PenaltyLayer : Layer {
  static constexpr bool kUsual = true;
  static constexpr unsigned kInPrompt = 0x8000, kMaxCount = 0x7fff;

  // Any thread: how many of the assumed drafts lie from `id` up to `id + width`.
  static INLINE int drafted(unsigned id, unsigned width) {
    int count = 0;
#pragma unroll 1
    for (int i = 0; kAssumesDrafts && i < assumed_drafts().count; ++i)
      count += assumed_drafts().ids[i] - id < width;
    return count;
  }

  static INLINE bool touches(const Row& row, unsigned id) {
    return (row.tables().penalty.marks[id / kTile] >> id / kSpan % 32 & 1) |
           (drafted(id, kSpan) > 0);
  }

  static INLINE bool assumes_drafts(const Row& row) { return row.state.penalty.window == kIntMax; }

  static INLINE bool raises(const Row& row) { return row.state.penalty.raises; }

  static INLINE void prefetch(const Row& row, int id) {
    if (touches(row, id)) ::prefetch(row.tables().penalty.entries + id);
  }

  // Any thread: the counter of what a token's entry cannot hold.
  static NOINLINE int* excess(int token) {
    auto& tables = shared().row.tables().penalty;
    int place = 0;
#pragma unroll 1
    for (; place < sizeof(tables.excess) / sizeof(int) - 1; ++place) {
      int owner = atomicCAS(&tables.excess_owner[place], 0, token + 1);
      if (owner == 0 || owner == token + 1) break;
    }
    return &tables.excess[place];
  }

  // Any thread: the rule, for one token.
  static NOINLINE float penalize(float z, unsigned entry, int token) {
    int more = drafted(token, 1);
    if (!entry && !more) return z;
    const auto& state = shared().row.state.penalty;
    int count = entry & kMaxCount;
    if (count == kMaxCount) count += *excess(token);
    count += more;
    if (!state.reversed) z = repeat_penalty(z, state.repetition);
    if (count != 0 && fabsf(z) != INF)
      z = __fsub_rn(__fsub_rn(z, state.presence), __fmul_rn(state.frequency, count));
    return state.reversed ? repeat_penalty(z, state.repetition) : z;
  }

  static INLINE void edit(const Row& row, int id, Span& span) {
    if (!touches(row, id)) return;
    uint4 e = *reinterpret_cast<const uint4*>(row.tables().penalty.entries + id);
    unsigned words[] = {e.x, e.y, e.z, e.w};
    auto entry = [&](int j) { return words[j / 2] >> j % 2 * 16 & 0xffff; };
    auto state = row.state.penalty;
    bool large_count = (e.x | e.y | e.z | e.w) & 0x40004000;
    if (large_count | state.extreme | (drafted(id, kSpan) > 0) | !(span_max(span) < 1e30f)) {
#pragma unroll
      for (int j = 0; j < kSpan; ++j) span.z[j] = penalize(span.z[j], entry(j), id + j);
      return;
    }
    // The same without a branch: a token that has no entry gets a penalty of 1 and a count of 0.
    // One correction turns z / r into the rounded quotient.
#pragma unroll
    for (int j = 0; j < kSpan; ++j) {
      float r = entry(j) ? state.repetition : 1, inverse = entry(j) ? state.inverse : 1;
      float z = span.z[j], quotient = z * inverse;
      quotient = fmaf(fmaf(-quotient, r, z), inverse, quotient);
      z = z < 0 ? __fmul_rn(z, r) : quotient;
      float count = __uint_as_float(0x4b000000 | (entry(j) & kMaxCount)) - 0x1p23f;
      z = fmaf(-state.presence, __saturatef(count), z);
      span.z[j] = __fsub_rn(z, __fmul_rn(state.frequency, count));
    }
  }

  static INLINE void reset(Row& row) {
    auto& tables = row.tables().penalty;
    clear_table(tables.entries);
    clear_table(tables.marks);
    clear_table(tables.excess_owner);
    clear_table(tables.excess);
  }

  // Any thread: counts one more of a token whose entry may be full.
  static INLINE void count_carefully(unsigned* word, int shift, int token) {
    for (unsigned seen = atomicOr(word, 0u);;) {
      if ((seen >> shift & kMaxCount) == kMaxCount) {
        atomicAdd(excess(token), 1);
        return;
      }
      unsigned found = atomicCAS(word, seen, seen + (1u << shift));
      if (found == seen) return;
      seen = found;
    }
  }

  // Any thread: marks a token's span, and returns the word that holds its entry.
  static INLINE unsigned* mark(const Row& row, unsigned token) {
    auto& tables = row.tables().penalty;
    atomicOr(&tables.marks[token / kTile], 1u << token / kSpan % 32);
    return reinterpret_cast<unsigned*>(tables.entries) + token / 2;
  }

  // Any thread, while no other adds: takes the token at a position out of its entry.
  static NOINLINE void forget(int position) {
    const Row& row = shared().row;
    auto& tables = row.tables().penalty;
    int token = row.tokens()[position], shift = (token & 1) * 16;
    if (token < 0) return;
    unsigned* word = reinterpret_cast<unsigned*>(tables.entries) + token / 2;
    if (position < row.prompt_length() && !row.state.penalty.counts_prompt) {
      if (tables.last_in_prompt[position / 8] >> position % 8 & 1)
        atomicAnd(word, ~(kInPrompt << shift));
      return;
    }
    if ((*static_cast<volatile unsigned*>(word) >> shift & kMaxCount) == kMaxCount) {
      int* more = excess(token);
      if (atomicAdd(more, -1) > 0) return;
      atomicAdd(more, 1);
    }
    atomicAdd(word, ~0u << shift);
  }

  // Any thread, while no other changes an entry: unmarks the span of a token that was forgotten, if
  // that has left it empty.
  static NOINLINE void tidy(int position) {
    auto& tables = shared().row.tables().penalty;
    int token = shared().row.tokens()[position];
    if (token < 0) return;
    auto* words = reinterpret_cast<volatile unsigned*>(tables.entries + (token & -kSpan));
    if (!(words[0] | words[1] | words[2] | words[3]))
      atomicAnd(&tables.marks[token / kTile], ~(1u << token / kSpan % 32));
  }

  static INLINE void count(const Row& row, int token, int position) {
    if (int old = position - row.state.penalty.window; old >= 0) forget(old), tidy(old);
    unsigned* word = mark(row, token);
    int shift = (token & 1) * 16;
    if (position >= kMaxCount) return count_carefully(word, shift, token);
    atomicAdd(word, 1u << shift);
  }

  // The whole block: enters the tokens at some positions.
  static NOINLINE void enter(int begin, int end, int may_fill) {
    const Row& row = shared().row;
#pragma unroll 1
    for (int position = begin + threadIdx.x; position < end; position += kThreads) {
      int token = row.tokens()[position], shift = token % 2 * 16;
      bool in_prompt = position < row.prompt_length();
      if (token < 0 || (in_prompt && row.state.penalty.skips_prompt)) continue;
      unsigned* word = mark(row, token);
      if (in_prompt && !row.state.penalty.counts_prompt) {
        atomicOr(word, kInPrompt << shift);
      } else if (may_fill) {
        count_carefully(word, shift, token);
      } else {
        atomicAdd(word, 1u << shift);
      }
    }
  }

  // The whole block: enters the prompt from `first` on, and finds each token's last place in it.
  // It goes backwards, so that the entries tell what the later rounds have held.
  static NOINLINE void enter_prompt(int first) {
    const Row& row = shared().row;
    auto& tables = row.tables().penalty;
    const int* tokens = row.tokens();
#pragma unroll 1
    for (int end = row.prompt_length(), begin; end > first; end = begin) {
      begin = (end - 1) & -kThreads;
      int position = begin + threadIdx.x, token = position < end ? tokens[position] : -1;
      bool last = token >= 0 && !static_cast<volatile unsigned short*>(tables.entries)[token];
#pragma unroll 1
      for (int later = position + 1; last & (later < end); ++later) last = tokens[later] != token;
      unsigned votes = ballot(last);
      if (lane() == 0) reinterpret_cast<unsigned*>(tables.last_in_prompt)[position / 32] = votes;
      __syncthreads();
      enter(max(begin, first), end, false);
      __syncthreads();
    }
  }

  static NOINLINE void observe(Row&, int from, int to) {
    Row& row = shared().row;
    int window = row.state.penalty.window;
    auto start = [&](int length) { return max(length - window, 0); };
    // The list of full entries has room for the tokens of one sequence, and not for any more.
    bool recounts = to < from && row.tables().penalty.excess_owner[0];
    __syncthreads();
    if (recounts) {
      reset(row);
      __syncthreads();
      from = 0;
    }
    if (from == 0 && window < row.max_seq_len && !row.state.penalty.counts_prompt)
      enter_prompt(start(from = row.prompt_length()));
    bool back = to < from;
    int begin = back ? max(to, start(from)) : start(from), end = back ? from : min(from, start(to));
#pragma unroll 1
    for (int position = begin + threadIdx.x; position < end; position += kThreads) forget(position);
    __syncthreads();
#pragma unroll 1
    for (int position = begin + threadIdx.x; position < end; position += kThreads) tidy(position);
    __syncthreads();
    enter(back ? start(to) : max(from, start(to)), back ? min(to, start(from)) : to,
          to > kMaxCount);
  }
};
