#include "core/layer.cuh"
#include "layers/common/add_bias.cuh"

// `embedding_bias`: one number per token. The table's padding stays 0.
struct DenseBiasLayer : Layer {
  static INLINE void prefetch(const Row& row, int id) {
    ::prefetch(row.tables().dense_bias.values + id);
  }

  static INLINE void edit(const Row& row, int id, Span& span) {
    struct alignas(16) Aligned : Span {};
    Aligned bias = *reinterpret_cast<const Aligned*>(row.tables().dense_bias.values + id);
#pragma unroll
    for (int j = 0; j < kSpan; ++j) span.z[j] = add_bias(span.z[j], bias.z[j]);
  }
};
