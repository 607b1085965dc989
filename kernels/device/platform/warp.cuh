// What the 32 lanes of a warp do together. No other file names a warp intrinsic.
//
// One whole warp calls each function from `sync_warp` on. A reduction gives every lane the same
// result, which does not depend on timing.

#include "platform/intrinsics.cuh"

INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return threadIdx.x / 32; }

// Integers that order as the floats do, with -0 below +0 and a positive NaN above everything.
INLINE int order_key(float x) {
  int bits = __float_as_int(x);
  return bits ^ (bits >> 31 & 0x7fffffff);
}
INLINE float from_order_key(int key) { return __int_as_float(key ^ (key >> 31 & 0x7fffffff)); }

constexpr unsigned kAllLanes = 0xffffffffu;

INLINE void sync_warp() { __syncwarp(); }

// The `x` of lane `from`.
template <class T>
INLINE T shuffle(T x, int from) {
  return __shfl_sync(kAllLanes, x, from);
}
template <class T>
INLINE T shuffle_xor(T x, int distance) {
  return __shfl_xor_sync(kAllLanes, x, distance);
}
template <class T>
INLINE T shuffle_up(T x, int distance) {
  return __shfl_up_sync(kAllLanes, x, distance);
}

// A bit for each lane that votes yes.
INLINE unsigned ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }
INLINE bool any_lane(bool vote) { return __any_sync(kAllLanes, vote); }
INLINE bool all_lanes(bool vote) { return __all_sync(kAllLanes, vote); }

// The sum of 32-bit integers, which takes one instruction where `warp_sum` takes five shuffles.
template <class T>
INLINE T warp_count(T x) {
  return __reduce_add_sync(kAllLanes, x);
}

INLINE int warp_min(int x) { return __reduce_min_sync(kAllLanes, x); }
INLINE int warp_max(int x) { return __reduce_max_sync(kAllLanes, x); }
INLINE float warp_max(float x) { return from_order_key(warp_max(order_key(x))); }

template <class T>
INLINE T warp_sum(T x) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) x += shuffle_xor(x, distance);
  return x;
}

template <class T>
INLINE T warp_inclusive_sum(T x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    T lower = shuffle_up(x, distance);
    if (lane() >= distance) x += lower;
  }
  return x;
}
