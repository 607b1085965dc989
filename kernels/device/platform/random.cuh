// Philox 4x32-10, the same numbers as decoding/philox.py.

#include "platform/intrinsics.cuh"

struct RandomBits {
  unsigned long long first, second;
};

INLINE RandomBits philox(unsigned long long seed, unsigned long long position, unsigned purpose,
                         unsigned attempt = 0) {
  unsigned key0 = seed, key1 = seed >> 32;
  unsigned a = position, b = position >> 32, c = purpose, d = attempt;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    unsigned long long first = 0xD2511F53ull * a, second = 0xCD9E8D57ull * c;
    a = unsigned(second >> 32) ^ b ^ key0;
    b = second;
    c = unsigned(first >> 32) ^ d ^ key1;
    d = first;
    key0 += 0x9E3779B9u;
    key1 += 0xBB67AE85u;
  }
  return {(unsigned long long)a << 32 | b, (unsigned long long)c << 32 | d};
}

// A number in [0, 1) with 53 random bits.
INLINE double uniform(unsigned long long bits) { return double(bits >> 11) * 0x1p-53; }
