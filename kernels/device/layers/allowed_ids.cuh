#include "core/layer.cuh"

// A request's own mask: bit t % 32 of word t / 32 allows token t, and `count` words are in use.
struct AllowedIdsLayer : Layer {
  static INLINE unsigned banned(const Row& row, int id) {
    int word = unsigned(id) / 32;
    unsigned bits = word < row.state.allowed_ids.count ? row.tables().allowed_ids.bits[word] : 0;
    return ~bits >> id % 32;
  }
};
