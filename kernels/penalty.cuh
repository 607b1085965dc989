// The repetition, presence and frequency penalties.
//
// Each token has a 16-bit entry: the top bit says that it is in the prompt, and the rest counts it.
// A count stops at `kMostCounted` and goes on in a short list, since few tokens can get that far.
// One bit per span marks where there are entries, so that the scan loads no others.
struct PenaltyLayer : Layer {
  static constexpr unsigned kInPrompt = 0x8000, kMostCounted = 0x7fff;

  static INLINE bool marked(const Row& row, int id) {
    return row.tables().penalty.marks[unsigned(id) / kTile] >> lane() & 1;
  }

  static INLINE void prefetch(const Row& row, int id) {
    if (marked(row, id)) ::prefetch(row.tables().penalty.entries + id);
  }

  // Any thread: the counter of what a token's entry cannot hold.
  static NOINLINE int* excess(int token) {
    auto& tables = shared().row.tables().penalty;
    int place = 0;
    for (; place < sizeof(tables.excess) / sizeof(int) - 1; ++place) {
      int owner = atomicCAS(&tables.excess_owner[place], 0, token + 1);
      if (owner == 0 || owner == token + 1) break;
    }
    return &tables.excess[place];
  }

  static INLINE float repeat(float z, float penalty) {
    return z < 0 ? __fmul_rn(z, penalty) : __fdiv_rn(z, penalty);
  }

  static INLINE float penalize(float z, unsigned entry, int token) {
    const auto& state = shared().row.state.penalty;
    int count = entry & kMostCounted;
    if (count == kMostCounted) count += *excess(token);
    z = repeat(z, state.repetition);
    if (count == 0 || fabsf(z) == INF) return z;
    return __fsub_rn(__fsub_rn(z, state.presence), __fmul_rn(state.frequency, count));
  }

  static INLINE void edit(const Row& row, int id, Span& span) {
    if (!marked(row, id)) return;
    uint4 e = *reinterpret_cast<const uint4*>(row.tables().penalty.entries + id);
    unsigned words[] = {e.x, e.y, e.z, e.w};
#pragma unroll
    for (int w = 0; w < kSpan / 2; ++w) {
      if (!words[w]) continue;
#pragma unroll
      for (int j = 2 * w; j < 2 * w + 2; ++j)
        if (unsigned entry = words[w] >> j % 2 * 16 & 0xffff)
          span.z[j] = penalize(span.z[j], entry, id + j);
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
      if ((seen >> shift & kMostCounted) == kMostCounted) {
        atomicAdd(excess(token), 1);
        return;
      }
      unsigned found = atomicCAS(word, seen, seen + (1u << shift));
      if (found == seen) return;
      seen = found;
    }
  }

  static INLINE void observe(Row& row, int from, int to) {
    auto& tables = row.tables().penalty;
    bool may_fill = max(from, to) > kMostCounted;
    if (to < from && may_fill) {  // rare enough to count again from the start
      reset(row);
      __syncthreads();
      from = 0;
    }
    for (int position = min(from, to) + threadIdx.x; position < max(from, to);
         position += kThreads) {
      int token = row.token(position), shift = token % 2 * 16;
      unsigned* word = reinterpret_cast<unsigned*>(tables.entries) + token / 2;
      atomicOr(&tables.marks[token / kTile], 1u << token / kSpan % 32);
      if (position < row.prompt_length() && !row.state.penalty.counts_prompt) {
        atomicOr(word, kInPrompt << shift);
      } else if (may_fill) {
        count_carefully(word, shift, token);
      } else {
        atomicAdd(word, (to > from ? 1u : ~0u) << shift);
      }
    }
  }
};
