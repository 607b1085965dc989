// The arithmetic of rolling hashes, in which a token j places from the end adds (id + 1) * base^j.
//
// It is modulo a prime. Modulo a power of two, a Thue-Morse pattern collides under every base.

#include "core/shared.cuh"

constexpr unsigned kPrime = 0x7FFFFFFF;

// a * b + c, for a and b below 2^32 and 2^31, and c below 2^63.
INLINE unsigned times(unsigned a, unsigned b, Fixed c = 0) { return (Fixed(a) * b + c) % kPrime; }

// Any thread: the base of a slot's hashes. No request can know it and make up collisions.
INLINE unsigned secret_base(const int* tokens) {
  return (reinterpret_cast<Fixed>(tokens) * 0x9E3779B97F4A7C15 >> 34) + 2;
}

NOINLINE unsigned power_of(unsigned base, int exponent) {
  unsigned product = 1;
#pragma unroll 1
  for (; exponent; exponent /= 2, base = times(base, base))
    product = times(product, exponent % 2 ? base : 1);
  return product;
}
