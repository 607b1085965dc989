#include "layers/bias.cuh"

// The entries of `LogitBiasLayer`, for a request that wants them after its penalties.
struct LateLogitBiasLayer : Layer {
  static INLINE bool touches(const Row& row, int id) { return LogitBiasLayer::touches(row, id); }
  static INLINE void edit(const Row& row, int id, Span& span) {
    LogitBiasLayer::edit(row, id, span);
  }
};
