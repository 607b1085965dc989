#include "core/layer.cuh"
#include "layers/common/sieve.cuh"

// DRY: penalises each token that would extend a repeat of earlier text.
//
// `runs[d]` counts the tokens at the end of the sequence that equal those d places earlier, so a
// new token costs one comparison per distance. The penalised tokens of the next step are kept in a
// hash table, probed linearly from a place that depends on their span. One bit per span marks where
// there are any.
template <int Bytes>
struct DryEntry {
  using Type = unsigned;
};
template <>
struct DryEntry<8> {
  using Type = unsigned long long;
};

struct DryLayer : Layer {
  using Own = decltype(Tables::dry);
  static constexpr unsigned kWindow = sizeof(Own::runs) / sizeof(Own::runs[0]);
  static constexpr unsigned kPlaces = sizeof(Own::entries) / sizeof(Own::entries[0]);
  // (token + 1) * kWindow + steps, where `steps` is 1 + the penalty's exponent, or 0 for no
  // penalty.
  using Entry = DryEntry<sizeof(Own::entries[0])>::Type;

  static INLINE Entry* entries(const Row& row) {
    return reinterpret_cast<Entry*>(row.tables().dry.entries);
  }
  static INLINE unsigned first_place(int token) {
    return unsigned(token) / kSpan * 0x9E3779B9u * (unsigned long long)kPlaces >> 32;
  }
  static INLINE unsigned next_place(unsigned place) { return place + 1 < kPlaces ? place + 1 : 0; }
  static INLINE int token_of(Entry entry) { return int(entry / kWindow) - 1; }

  static INLINE bool applies(const Row& row) { return row.state.dry.filled; }

  static INLINE bool touches(const Row& row, unsigned id) {
    return row.tables().dry.marks[id / kTile] >> id / kSpan % 32 & 1;
  }

  static INLINE bool raises(const Row&) { return false; }

  // Any thread.
  static INLINE float penalty(const Row& row, int exponent) {
    double product = row.state.dry.multiplier, power = row.state.dry.base;
#pragma unroll 1
    for (; exponent; exponent /= 2, power *= power)
      if (exponent % 2) product *= power;
    return fminf(product, kFloatMax);
  }

  static INLINE void edit(const Row& row, int id, Span& span) {
    if (!touches(row, id)) return;
#pragma unroll 1
    for (unsigned place = first_place(id); Entry entry = entries(row)[place];
         place = next_place(place)) {
      int offset = token_of(entry) - id, steps = entry % kWindow;
      if (unsigned(offset) >= kSpan || steps == 0) continue;
      float fine = penalty(row, steps - 1);
#pragma unroll
      for (int j = 0; j < kSpan; ++j)
        if (j == offset) span.z[j] -= fine;
    }
  }

  // Any thread: enters a token, or raises its steps.
  static INLINE void enter(Row& row, int token, int steps) {
    Entry entry = Entry(token + 1) * kWindow + steps;
    for (unsigned place = first_place(token);; place = next_place(place)) {
      Entry* address = entries(row) + place;
      Entry seen = *static_cast<volatile Entry*>(address);  // spares most atomics in a long loop
      if (!seen) seen = atomicCAS(address, Entry(0), entry);
      if (!seen) break;
      if (token_of(seen) != token) continue;
      if (seen < entry) atomicMax(address, entry);
      return;
    }
    atomicOr(&row.tables().dry.marks[token / kTile], int(1u << token / kSpan % 32));
    row.state.dry.filled = true;
  }

  // The whole block: looks for breakers that end after `from`, up to `to`. `breaker` keeps the one
  // that starts last, the longest of several, as start * 2^32 + end.
  static INLINE void find_breakers(Row& row, int from, int to) {
    auto& state = row.state.dry;
    const volatile long long& latest = state.breaker;
    sift_for_words(row.tables().dry.words, state.count, 0, from, to);
#pragma unroll 1
    for (int end = to - warp(); end > max(from, shuffle(int(latest >> 32), 0)); end -= kWarps) {
      if (!passes(0, end)) continue;
      long long start = latest_start(row.tables().dry.words, state.count, end);
      if (start >= 0 && lane() == 0) atomicMax(&state.breaker, start << 32 | end);
    }
  }

  // The whole block: brings `runs` from `from` tokens to `to`, and enters the tokens that would
  // extend a run, counting at most `limit` of it.
  static INLINE void enter_runs(Row& row, int from, int to, int limit) {
    const auto& state = row.state.dry;
    const int* tokens = row.tokens();
    int window = min(state.window, to), added = to - from;
#pragma unroll 1
    for (int d = 1 + threadIdx.x; d < window; d += kThreads) {
      auto& stored = row.tables().dry.runs[d];
      int before = d < from ? stored : 0, most = min(state.longest, window - d), run = 0;
#pragma unroll 1
      while (run < min(added, most) && same_token(tokens[to - 1 - run], tokens[to - 1 - run - d]))
        ++run;
      if (run == added) run = min(run + before, most);
      stored = run;
      int steps = min(run, limit) - state.allowed + 1;
      if (steps > 0 && tokens[to - d] >= 0) enter(row, tokens[to - d], steps);
    }
  }

  // The whole block: lifts the penalty of each token that is a breaker by itself.
  static INLINE void spare_breakers(const Row& row) {
    const int* words = row.tables().dry.words;
    int count = row.state.dry.count;
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += kThreads) {
      int token = ~words[i];
      if (token < 0 || (i + 1 < count && words[i + 1] >= 0)) continue;
      volatile Entry* table = entries(row);
      for (unsigned place = first_place(token); Entry entry = table[place];
           place = next_place(place))
        if (token_of(entry) == token) table[place] = Entry(token + 1) * kWindow;
    }
  }

  // The whole block: the penalties that follow `to` tokens, given the state after `from` <= `to`.
  static NOINLINE void renew(int from, int to) {
    Row& row = shared().row;
    auto& state = row.state.dry;
    if (state.filled) {
      clear_table(row.tables().dry.entries);
      clear_table(row.tables().dry.marks);
    }
    if (from == 0 && threadIdx.x == 0) state.breaker = 0;
    publish(state.filled, 0);
    int first = max(to - state.window, 0);
    if (state.count) find_breakers(row, max(from, first), to);
    __syncthreads();
    enter_runs(row, from, to, state.breaker >> 32 >= first ? to - int(state.breaker) : to);
    __syncthreads();
    if (state.filled) spare_breakers(row);
  }

  static INLINE void observe(Row&, int from, int to) { renew(to < from ? 0 : from, to); }
};
