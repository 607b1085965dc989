#include "core/layer.cuh"
#include "layers/common/add_bias.cuh"
#include "layers/common/words.cuh"

// `logit_bias`: `count` entries sorted by id, and for each tile the index of its first.
//
// For `sequence_bias`, a table of words follows them, whose heads hold the index of their last
// token's entry. That entry gets the value of the longest word that applies, in which the host has
// summed the shorter ones. Those come first, and the last token by itself is one of them.
struct LogitBiasLayer : Layer {
  static INLINE bool applies(const Row& row) { return !row.state.logit_bias.late; }

  static INLINE bool touches(const Row& row, int id) {
    const int* first = row.tables().logit_bias.first + unsigned(id) / kTile;
    return first[0] != first[1];
  }

  // Any thread: the first entry whose id is at least this one, if that lies from `low` to `high`.
  static INLINE int first_from(const int* ids, int id, int low, int high) {
#pragma unroll 1
    while (low < high) {
      int middle = (low + high) / 2;
      if (ids[middle] < id) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  static INLINE void edit(const Row& row, int id, Span& span) {
    const auto& tables = row.tables().logit_bias;
    int tile = id / kTile, begin = tables.first[tile], end = tables.first[tile + 1];
    // The ids differ, so in a tile that is full of entries these bounds meet at once.
    int entry = first_from(tables.ids, id, max(begin, end - (kTile - id % kTile)),
                           min(end, begin + id % kTile));
#pragma unroll 1
    for (; entry < end; ++entry) {
      int place = tables.ids[entry] - id;
      if (place >= kSpan) break;
      float bias = tables.values[entry];
#pragma unroll
      for (int j = 0; j < kSpan; ++j)
        if (j == place) span.z[j] = add_bias(span.z[j], bias);
    }
  }

  static INLINE void reset(Row& row) {
    auto& tables = row.tables().logit_bias;
    for (int tile = threadIdx.x; tile <= row.tiles; tile += kThreads)
      tables.first[tile] = first_from(tables.ids, tile * kTile, 0, row.state.logit_bias.count);
  }

  // The whole block: sets the values that follow `length` tokens.
  static NOINLINE void renew(int length) {
    const Row& row = shared().row;
    auto& tables = row.tables().logit_bias;
    int first = row.state.logit_bias.count, count = row.state.logit_bias.words;
    const int* words = tables.ids + first;
    int* longest = reinterpret_cast<int*>(tables.values);  // a head, for a moment
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += kThreads)
      if (words[i] < 0) longest[~words[i]] = 0;
    __syncthreads();
    find_word_endings(row, words, count, length,
                      [&](int head, int) { atomicMax(longest + ~words[head], head); });
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += kThreads)
      if (int entry = ~words[i]; entry >= 0 && (i + 1 == count || words[i + 1] < 0))
        longest[entry] = longest[first + longest[entry]];
  }

  static INLINE bool observes(const Row& row) { return row.state.logit_bias.words; }
  static INLINE bool needs_history(const Row& row) { return observes(row); }
  static INLINE void observe(Row&, int from, int to) { renew(to); }
};
