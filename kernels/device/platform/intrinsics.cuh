// All the inline PTX. hip.cuh and the test emulator replace this file and no other.

#define INLINE __device__ __forceinline__
#define NOINLINE __device__ __noinline__
#define KERNEL extern "C" __global__ __launch_bounds__(kThreads, kResidentBlocks) void

extern __shared__ __align__(16) char dynamic_memory[];

// From bit 24 on, a shared address holds the block's rank in its cluster, which here is always 0.
// Without the mask, functions keep reading that rank from a slow register.
#define shared_memory \
  static_cast<char*>( \
      __cvta_shared_to_generic(unsigned(__cvta_generic_to_shared(dynamic_memory)) & 0xffffff))

INLINE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float log2_fast(float x) {
  asm("lg2.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The larger number, or a positive NaN if either is a NaN.
INLINE float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

INLINE float min_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The same for each half of two words that hold 16-bit logits.
INLINE unsigned max_nan_pairs(unsigned a, unsigned b) {
  if (kDtype == kFloat16) {
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

INLINE unsigned min_nan_pairs(unsigned a, unsigned b) {
  if (kDtype == kFloat16) {
    asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

constexpr bool kComparesPairs = kDtype == kFloat16 || __CUDA_ARCH__ >= 900;

// If `kComparesPairs`: for each half, in how many of four words it is at least that of `least`, as
// a number of the logits' dtype.
INLINE unsigned count_pairs(const unsigned* words, unsigned least) {
  unsigned count = 0;
#define COUNT_PAIRS(type)                                                    \
  asm("{ .reg .b32 a, b, c, d;"                                              \
      "set.ge." type "." type " a, %1, %5; set.ge." type "." type            \
      " b, %2, %5;"                                                          \
      "set.ge." type "." type " c, %3, %5; set.ge." type "." type            \
      " d, %4, %5;"                                                          \
      "add." type " a, a, b; add." type " c, c, d; add." type " %0, a, c; }" \
      : "=r"(count)                                                          \
      : "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(least))
  if constexpr (kDtype == kFloat16) {
    COUNT_PAIRS("f16x2");
  } else if constexpr (kComparesPairs) {
    COUNT_PAIRS("bf16x2");
  }
#undef COUNT_PAIRS
  return count;
}

// `count + (a > b)`, as a chain of carries. The compiler's own takes two instructions more.
INLINE int add_if_above(int count, unsigned long long a, unsigned long long b) {
  asm("{ .reg .u64 difference; .reg .u32 borrow;"
      "sub.cc.u64 difference, %2, %1;"
      "subc.u32 borrow, 0, 0;"
      "sub.u32 %0, %0, borrow; }"
      : "+r"(count)
      : "l"(a), "l"(b));
  return count;
}

INLINE float half_to_float(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

INLINE unsigned short float_to_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

INLINE unsigned short float_to_bfloat(float x) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

// 0, as far as the compiler knows a different number in each thread.
INLINE unsigned opaque_zero() {
  unsigned zero;
  asm("mov.u32 %0, %%tid.y;" : "=r"(zero));
  return zero;
}

// Tells the compiler that a pointer kept in shared memory leads to global memory.
template <class T>
INLINE T* global(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Loads 16 aligned bytes that will hardly be read again, so that they displace nothing else.
INLINE uint4 load_streaming(const void* address) {
  return __ldcs(static_cast<const uint4*>(address));
}

// Starts to bring the bytes at a valid global address into the cache, and does not wait for them.
INLINE void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Counts one arrival out of `expected`, and resets the counter on the last. Whatever a block wrote
// before it arrived is visible to the block that arrives last.
INLINE bool arrive_last(unsigned* counter, unsigned expected) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(expected - 1)
               : "memory");
  return before == expected - 1;
}

// Every kernel calls this before it writes, or relies on what it reads. From compute capability 9.0
// on, kernels are launched while their predecessor in the stream still runs, and wait here for all
// its writes.
INLINE void await_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
