#include "core/row.cuh"

// The repetition penalty of a token that has been seen.
INLINE float repeat_penalty(float z, float penalty) {
  return z < 0 ? __fmul_rn(z, penalty) : __fdiv_rn(z, penalty);
}
