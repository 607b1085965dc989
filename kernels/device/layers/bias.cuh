#include "core/layer.cuh"
#include "layers/common/add_bias.cuh"

// `logit_bias`: entries sorted by id, and for each tile the index of its first.
struct LogitBiasLayer : Layer {
  static INLINE bool applies(const Row& row) { return !row.state.logit_bias.late; }

  static INLINE bool touches(const Row& row, int id) {
    const int* first = row.tables().logit_bias.first + unsigned(id) / kTile;
    return first[0] != first[1];
  }

  static INLINE void edit(const Row& row, int id, Span& span) {
    const auto& tables = row.tables().logit_bias;
    int tile = id / kTile, begin = tables.first[tile], end = tables.first[tile + 1];
#pragma unroll 1
    for (int entry = begin; entry < end; ++entry) {
      int place = tables.ids[entry] - id;
      if (unsigned(place) >= kSpan) continue;
      float bias = tables.values[entry];
#pragma unroll
      for (int j = 0; j < kSpan; ++j)
        if (j == place) span.z[j] = add_bias(span.z[j], bias);
    }
  }

  static INLINE void reset(Row& row) {
    auto& tables = row.tables().logit_bias;
    for (int tile = threadIdx.x; tile <= row.tiles; tile += kThreads) {
      int low = 0, high = row.state.logit_bias.count;
      while (low < high) {
        int middle = (low + high) / 2;
        if (tables.ids[middle] < tile * kTile) {
          low = middle + 1;
        } else {
          high = middle;
        }
      }
      tables.first[tile] = low;
    }
  }
};
