#include "core/layer.cuh"
#include "layers/common/repeat_penalty.cuh"
#include "scan/spans.cuh"

// The repetition, presence and frequency penalties.
//
// Each token has a 16-bit entry: the top bit says that it is in the prompt, and the rest counts it.
// A count stops at `kMaxCount` and goes on in a short list, since few tokens can get that far.
// One bit per span marks where there are entries, so that the scan loads no others.
struct PenaltyLayer : Layer {
  static constexpr unsigned kInPrompt = 0x8000, kMaxCount = 0x7fff;

  static INLINE bool touches(const Row& row, unsigned id) {
    return row.tables().penalty.marks[id / kTile] >> id / kSpan % 32 & 1;
  }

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
    if (!entry) return z;
    const auto& state = shared().row.state.penalty;
    int count = entry & kMaxCount;
    if (count == kMaxCount) count += *excess(token);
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
    if (large_count | state.extreme | !(span_max(span) < 1e30f)) {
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

  static INLINE void count(const Row& row, int token, int position) {
    unsigned* word = mark(row, token);
    int shift = (token & 1) * 16;
    if (position >= kMaxCount) return count_carefully(word, shift, token);
    atomicAdd(word, 1u << shift);
  }

  static INLINE void observe(Row& row, int from, int to) {
    bool may_fill = max(from, to) > kMaxCount;
    if (to < from && may_fill) {  // rare enough to count again from the start
      reset(row);
      __syncthreads();
      from = 0;
    }
#pragma unroll 1
    for (int position = min(from, to) + threadIdx.x; position < max(from, to);
         position += kThreads) {
      int token = row.token(position), shift = token % 2 * 16;
      bool in_prompt = position < row.prompt_length();
      if (token < 0 || (in_prompt && row.state.penalty.skips_prompt)) continue;
      unsigned* word = mark(row, token);
      if (in_prompt && !row.state.penalty.counts_prompt) {
        atomicOr(word, kInPrompt << shift);
      } else if (may_fill) {
        count_carefully(word, shift, token);
      } else {
        atomicAdd(word, (to > from ? 1u : ~0u) << shift);
      }
    }
  }
};
