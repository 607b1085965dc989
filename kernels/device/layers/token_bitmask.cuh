#include "core/layer.cuh"

// A grammar's mask for this step: bit t % 32 of word t / 32 allows token t.
struct TokenBitmaskLayer : Layer {
  static constexpr bool kUsual = true;

  static INLINE unsigned banned(const Row& row, int id) {
    int word = unsigned(id) / 32;
    return ~(word < row.bitmask_words ? global(row.bitmask)[word] : 0) >> id % 32;
  }
};
