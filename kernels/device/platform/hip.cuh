// What takes the place of intrinsics.cuh on AMD's GPUs. That file says what each function is for.
//
// A warp stays 32 lanes, which on gfx9 is half a wave. A wave has one program counter, so its two
// warps must reach a block's barrier by the same calls. The test emulator checks that.

#define INLINE __device__ __forceinline__
#define NOINLINE __device__ __attribute__((noinline))
#define KERNEL extern "C" __global__ __launch_bounds__(kThreads) void

// Static, since hipRTC 6.3 crashes on an `extern` array in a function that is not inlined.
alignas(16) __shared__ char shared_memory[SHARED_BYTES];

// CUDA's names follow, where HIP lacks them or means something else by them. They are macros, so
// they hide whatever a release of HIP declares.
namespace hip {

// HIP's vectors have constructors, so they cannot stand in a union.
struct alignas(8) Words2 {
  unsigned x, y;
};
struct alignas(16) Words4 {
  unsigned x, y, z, w;
};

INLINE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// Where this warp starts in its wave.
#ifdef __GFX9__
INLINE unsigned first_lane() { return threadIdx.x & 32; }
INLINE unsigned ballot(bool vote) { return __builtin_amdgcn_ballot_w64(vote) >> first_lane(); }
#else
INLINE unsigned first_lane() { return 0; }
INLINE unsigned ballot(bool vote) { return __builtin_amdgcn_ballot_w32(vote); }
#endif

template <class T>
INLINE T shuffle(T x, unsigned from) {
  static_assert(sizeof(T) % 4 == 0);
  int words[sizeof(T) / 4];
  __builtin_memcpy(words, &x, sizeof(T));
  for (int& word : words) word = __builtin_amdgcn_ds_bpermute(4 * (first_lane() + from % 32), word);
  __builtin_memcpy(&x, words, sizeof(T));
  return x;
}

template <class T>
INLINE T shuffle_up(T x, unsigned distance) {
  return shuffle(x, threadIdx.x - (threadIdx.x % 32 < distance ? 0 : distance));
}

template <class T, class Join>
INLINE T reduce(T x, Join join) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    x = join(x, hip::shuffle(x, threadIdx.x ^ distance));
  return x;
}

// HIP's own conversion is undefined out of range, and for NaN.
INLINE unsigned long long round_and_clamp(float x) {
  return x >= 0x1p64f ? ~0ull : static_cast<unsigned long long>(rintf(x > 0 ? x : 0));
}

}  // namespace hip

#define uint2 hip::Words2
#define uint4 hip::Words4
#define __syncwarp() hip::sync_warp()
#define __ballot_sync(lanes, vote) hip::ballot(vote)
#define __any_sync(lanes, vote) (hip::ballot(vote) != 0)
#define __all_sync(lanes, vote) (hip::ballot(vote) == ~0u)
#define __shfl_sync(lanes, x, from) hip::shuffle(x, from)
#define __shfl_xor_sync(lanes, x, distance) hip::shuffle(x, threadIdx.x ^ (distance))
#define __shfl_up_sync(lanes, x, distance) hip::shuffle_up(x, distance)
#define __reduce_add_sync(lanes, x) hip::reduce(x, [](auto a, auto b) { return a + b; })
#define __reduce_min_sync(lanes, x) hip::reduce(x, [](auto a, auto b) { return a < b ? a : b; })
#define __reduce_max_sync(lanes, x) hip::reduce(x, [](auto a, auto b) { return a < b ? b : a; })
#define __float2ull_rn(x) hip::round_and_clamp(x)
#define __popc(x) __builtin_popcount(x)           // HIP's is unsigned
#define __saturatef(x) fminf(fmaxf(x, 0.f), 1.f)  // HIP's keeps a NaN

INLINE float exp2_fast(float x) { return __builtin_amdgcn_exp2f(x); }
INLINE float log2_fast(float x) { return __builtin_log2f(x); }  // the bare one drops subnormals

INLINE float max_nan(float a, float b) {
  return __builtin_isunordered(a, b) ? __builtin_nanf("") : fmaxf(a, b);
}

INLINE float min_nan(float a, float b) {
  return __builtin_isunordered(a, b) ? __builtin_nanf("") : fminf(a, b);
}

INLINE float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

INLINE unsigned short float_to_half(float x) {
  return __builtin_bit_cast(unsigned short, _Float16(x));
}

INLINE unsigned short float_to_bfloat(float x) {
  unsigned bits = __float_as_uint(x), odd = bits >> 16 & 1;
  return __builtin_isnan(x) ? 0x7fff : (bits + 0x7fff + odd) >> 16;
}

// `choose` gives one of its arguments or a NaN, so no result needs rounding.
template <float choose(float, float)>
INLINE unsigned choose_in_pairs(unsigned a, unsigned b) {
  auto one = [](unsigned x, unsigned y) -> unsigned {
    if (kDtype == kFloat16) return float_to_half(choose(half_to_float(x), half_to_float(y)));
    return __float_as_uint(choose(__uint_as_float(x << 16), __uint_as_float(y << 16))) >> 16;
  };
  return one(a, b) | one(a >> 16, b >> 16) << 16;
}
INLINE unsigned max_nan_pairs(unsigned a, unsigned b) { return choose_in_pairs<max_nan>(a, b); }
INLINE unsigned min_nan_pairs(unsigned a, unsigned b) { return choose_in_pairs<min_nan>(a, b); }

constexpr bool kComparesPairs = false;
INLINE unsigned count_pairs(const unsigned*, unsigned) { return 0; }

INLINE int add_if_above(int count, unsigned long long a, unsigned long long b) {
  return count + (a > b);
}

INLINE unsigned opaque_zero() { return 0; }

template <class T>
INLINE T* global(T* pointer) {
  __builtin_assume(!__builtin_amdgcn_is_shared((const void*)pointer) &
                   !__builtin_amdgcn_is_private((const void*)pointer));
  return pointer;
}

INLINE uint4 load_streaming(const void* address) {
  using Vector = unsigned __attribute__((vector_size(16), may_alias));
  return __builtin_bit_cast(uint4, __builtin_nontemporal_load(static_cast<const Vector*>(address)));
}

INLINE void prefetch(const void*) {}

INLINE bool arrive_last(unsigned* counter, unsigned expected) {
  unsigned last = expected - 1;
  return __builtin_amdgcn_atomic_inc32(counter, last, __ATOMIC_ACQ_REL, "agent") == last;
}

// Launches do not overlap here.
INLINE void await_predecessor() {}
