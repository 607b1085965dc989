// Just enough of CUDA to run the kernels' unchanged sources on a CPU. It stands in for
// platform/intrinsics.cuh too.
//
// Blocks run one after another, and a block's threads are fibers. A fiber runs until it has to wait
// for others, and whole warps run as far ahead as barriers allow, so a missing barrier shows as a
// wrong result. Successive launches schedule blocks, warps and lanes in opposite orders. Shared
// memory starts out as garbage, and threads that wait for each other in vain end the launch. So do
// two warps that are one wave on AMD's GPUs, if they wait at different barriers.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define INLINE inline
#define NOINLINE
#define __device__
#define __forceinline__ inline
#define KERNEL extern "C" void

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
static struct {
  unsigned x;
} threadIdx, blockIdx, gridDim;
alignas(16) static char shared_memory[1 << 17];

namespace emulator {

constexpr int kMostThreads = 1024, kStackBytes = 1 << 16;
enum Wait { kReady, kAtWarp, kAtBlock, kDone };
enum Fault { kNoFault, kHung, kOverrun, kSplitWave };

using Place = void* [5];  // for gcc's own setjmp, which is several times as quick as libc's
static Place scheduler, fibers[kMostThreads];
static Wait waits[kMostThreads];
static uint64_t posted[2][kMostThreads];
static int turn[kMostThreads], started;
static void* outermost[kMostThreads];          // the frame of each fiber's `fiber_main`
static uintptr_t barriers[kMostThreads / 32];  // a hash of the calls that led each warp to its last
static void (*entry)();
static bool backwards;
static int rounds;  // how often in this launch a warp has run until it had to wait

inline int ordered(int i, int n) { return backwards ? n - 1 - i : i; }
inline bool lane_runs(int turn) { return threadIdx.x % 32 == ordered(turn, 32); }

__attribute__((noinline)) static void go_to(Place place) { __builtin_longjmp(place, 1); }

// Each lane hands over to the next, and the last one to the scheduler.
static void wait(Wait reason) {
  waits[threadIdx.x] = reason;
  if (__builtin_setjmp(fibers[threadIdx.x])) return;
  if (threadIdx.x == started || lane_runs(31)) go_to(scheduler);
  go_to(fibers[threadIdx.x += backwards ? -1 : 1]);
}

// A frame starts with the address of its caller's frame, and then the address to return to.
__attribute__((noinline)) static void wait_at_block() {
  if (threadIdx.x % 32 == 0) {
    uintptr_t calls = 0;
    void** frame = static_cast<void**>(__builtin_frame_address(0));
    for (; frame != outermost[threadIdx.x]; frame = static_cast<void**>(frame[0]))
      calls = calls * 1000003 + uintptr_t(frame[1]);
    barriers[threadIdx.x / 32] = calls;
  }
  wait(kAtBlock);
}

static void fiber_main() {
  outermost[threadIdx.x] = __builtin_frame_address(0);
  while (true) {
    wait(kDone);
    entry();
  }
}

__attribute__((noinline)) static void resume_warp(int first) {
  ++rounds;
  threadIdx.x = first + ordered(0, 32);
  if (!__builtin_setjmp(scheduler)) go_to(fibers[threadIdx.x]);
}

__attribute__((noinline)) static void start(int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  threadIdx.x = thread;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Runs a warp up to its next block barrier or its end. False if its lanes part ways.
static bool run_warp(int first) {
  while (true) {
    resume_warp(first);
    for (int i = 1; i < 32; ++i)
      if (waits[first + i] != waits[first]) return false;
    if (waits[first] != kAtWarp) return true;
  }
}

static Fault run_block(int threads) {
  memset(turn, 0, sizeof(turn));
  while (true) {
    for (int w = 0; w < threads / 32; ++w)
      if (!run_warp(32 * ordered(w, threads / 32))) return kHung;
    for (int t = 32; t < threads; t += 32)
      if (waits[t] != waits[0]) return kHung;
    if (waits[0] == kDone) return kNoFault;
    for (int w = 1; w < threads / 32; w += 2)
      if (barriers[w] != barriers[w - 1]) return kSplitWave;
  }
}

static Fault launch(void (*kernel)(), int blocks, int threads, int shared_bytes) {
  for (; started < threads; ++started) start(started);
  entry = kernel, rounds = 0;
  backwards = !backwards;
  gridDim.x = blocks;
  for (int b = 0; b < blocks; ++b) {
    blockIdx.x = ordered(b, blocks);
    memset(shared_memory, 0x5a, shared_bytes + 1024);
    if (Fault fault = run_block(threads)) return started = 0, fault;
    for (int i = 0; i < 1024; ++i)
      if (shared_memory[shared_bytes + i] != 0x5a) return kOverrun;
  }
  return kNoFault;
}

template <class To, class From>
inline To bits_as(From x) {
  To result = {};
  memcpy(&result, &x, sizeof(From) < sizeof(To) ? sizeof(From) : sizeof(To));
  return result;
}

// Every lane posts a value, and gets the values of its whole warp.
template <class T>
inline const uint64_t* exchange(T x) {
  uint64_t* board = posted[turn[threadIdx.x] ^= 1];
  board[threadIdx.x] = bits_as<uint64_t>(x);
  wait(kAtWarp);
  return board + threadIdx.x / 32 * 32;
}

template <class T, class Join>
inline T reduce(T x, Join join) {
  const uint64_t* values = exchange(x);
  static T result;  // the lane that runs first works it out for all
  if (!lane_runs(0)) return result;
  result = bits_as<T>(values[0]);
  for (int i = 1; i < 32; ++i) result = join(result, bits_as<T>(values[i]));
  return result;
}

template <class T, class Change>
inline T update(T* address, Change change) {
  T old = *address;
  *address = change(old);
  return old;
}

}  // namespace emulator

extern "C" int emulated_rounds() { return emulator::rounds; }

#define EMULATE(name, Arguments)                                                              \
  extern "C" int emulate_##name(void* arguments, int blocks, int threads, int shared_bytes) { \
    static Arguments copy;                                                                    \
    memcpy(&copy, arguments, sizeof(copy));                                                   \
    return emulator::launch([] { name(copy); }, blocks, threads, shared_bytes);               \
  }

template <class T>
inline T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
inline T max(T a, T b) {
  return a < b ? b : a;
}

inline void __syncthreads() { emulator::wait_at_block(); }
inline void __syncwarp() { emulator::wait(emulator::kAtWarp); }
inline void __threadfence() {}

template <class T>
inline T __shfl_sync(unsigned, T x, int lane) {
  return emulator::bits_as<T>(emulator::exchange(x)[lane % 32]);
}
template <class T>
inline T __shfl_xor_sync(unsigned mask, T x, int distance) {
  return __shfl_sync(mask, x, threadIdx.x ^ distance);
}
template <class T>
inline T __shfl_up_sync(unsigned mask, T x, unsigned distance) {
  return __shfl_sync(mask, x, threadIdx.x - (threadIdx.x % 32 >= distance ? distance : 0));
}
template <class T>
inline T __reduce_max_sync(unsigned, T x) {
  return emulator::reduce(x, max<T>);
}
template <class T>
inline T __reduce_min_sync(unsigned, T x) {
  return emulator::reduce(x, min<T>);
}
template <class T>
inline T __reduce_add_sync(unsigned, T x) {
  return emulator::reduce(x, [](T a, T b) { return a + b; });
}
inline unsigned __reduce_or_sync(unsigned, unsigned x) {
  return emulator::reduce(x, [](unsigned a, unsigned b) { return a | b; });
}
inline unsigned __ballot_sync(unsigned mask, bool x) {
  return __reduce_or_sync(mask, unsigned(x) << threadIdx.x % 32);
}
inline bool __any_sync(unsigned mask, bool x) { return __ballot_sync(mask, x); }
inline bool __all_sync(unsigned mask, bool x) { return !__ballot_sync(mask, !x); }

#define ATOMIC(name, result)                                         \
  template <class T, class U>                                        \
  inline T name(T* address, U operand) {                             \
    T x = operand;                                                   \
    return emulator::update(address, [&](T old) { return result; }); \
  }
ATOMIC(atomicAdd, old + x)
ATOMIC(atomicOr, old | x)
ATOMIC(atomicAnd, old& x)
ATOMIC(atomicMax, max(old, x))
ATOMIC(atomicMin, min(old, x))
ATOMIC(atomicExch, x)
template <class T>
inline T atomicCAS(T* address, T expected, T x) {
  return emulator::update(address, [&](T old) { return old == expected ? x : old; });
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) >> shift % 32;
}
inline float __int_as_float(int x) { return emulator::bits_as<float>(x); }
inline float __uint_as_float(unsigned x) { return emulator::bits_as<float>(x); }
inline int __float_as_int(float x) { return emulator::bits_as<int>(x); }
inline unsigned __float_as_uint(float x) { return emulator::bits_as<unsigned>(x); }
inline unsigned long long __float2ull_rn(float x) { return x > 0 ? llrintf(x) : 0; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return a / b; }

// platform/intrinsics.cuh
inline float exp2_fast(float x) { return x < -126 ? 0 : exp2f(x); }
inline float log2_fast(float x) { return log2f(x); }
inline float max_nan(float a, float b) { return a != a || b != b ? NAN : fmaxf(a, b); }
inline float min_nan(float a, float b) { return a != a || b != b ? NAN : fminf(a, b); }
inline int add_if_above(int count, uint64_t a, uint64_t b) { return count + (a > b); }
inline float half_to_float(unsigned short bits) { return emulator::bits_as<_Float16>(bits); }
inline unsigned short float_to_half(float x) {
  return emulator::bits_as<unsigned short>(_Float16(x));
}
inline unsigned short float_to_bfloat(float x) {
  unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
template <class T>
inline T* global(T* pointer) {
  return pointer;
}
inline uint4 load_streaming(const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % 16) abort();
  return *static_cast<const uint4*>(address);
}
inline bool arrive_last(unsigned* counter, unsigned expected) {
  *counter = *counter >= expected - 1 ? 0 : *counter + 1;
  return *counter == 0;
}
inline unsigned opaque_zero() { return 0; }
inline void prefetch(const void*) {}
template <class Join>
inline unsigned join_pairs(unsigned a, unsigned b, bool halves, Join join) {
  auto read = [&](unsigned x) { return halves ? half_to_float(x) : __uint_as_float(x << 16); };
  auto one = [&](unsigned x, unsigned y) -> unsigned {
    return (halves ? float_to_half : float_to_bfloat)(join(read(x), read(y)));
  };
  return one(a, b) | one(a >> 16, b >> 16) << 16;
}
constexpr bool kComparesPairs = true;
inline unsigned count_in_pairs(const unsigned* words, unsigned least, bool halves) {
  unsigned count = 0;
  for (int w = 0; w < 4; ++w) {
    unsigned reached = join_pairs(words[w], least, halves, [](float a, float b) { return a >= b; });
    count = join_pairs(count, reached, halves, [](float a, float b) { return a + b; });
  }
  return count;
}
#define count_pairs(words, least) count_in_pairs(words, least, kDtype == kFloat16)
#define max_nan_pairs(a, b) join_pairs(a, b, kDtype == kFloat16, max_nan)
#define min_nan_pairs(a, b) join_pairs(a, b, kDtype == kFloat16, min_nan)
inline void await_predecessor() {}
