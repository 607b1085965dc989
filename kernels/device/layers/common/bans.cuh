// The tokens that a layer bans in the next step: a bit for each in its table `bits`. Bit t % 32 of
// its field `marks` is set if tile t may have any, so the scan reads little of a sparse table.

#include "core/row.cuh"

// Any thread calls the functions of this file.
INLINE unsigned mark_of(int id) { return 1u << unsigned(id) / kTile % 32; }

INLINE unsigned read_bans(const int* bits, int marks, int id) {
  return marks & mark_of(id) ? unsigned(bits[unsigned(id) / 32]) >> id % 32 : 0;
}

INLINE void add_ban(int* bits, int& marks, int token) {
  atomicOr(bits + token / 32, int(1u << token % 32));
  atomicOr(&marks, int(mark_of(token)));
}
