// The compiler's built-ins that platform/hip.cuh calls, so that the emulator can run that header
// as for gfx9. A wave has 64 lanes, and what a warp sees of the other half is garbage.
#undef INLINE
#undef NOINLINE
#undef KERNEL
#define __GFX9__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ extern
#define SHARED_BYTES sizeof(shared_memory)

inline int amdgcn_bpermute(int address, int word) {
  const uint64_t* words = emulator::exchange(word);
  int lane = address / 4 % 64;
  return lane / 32 == threadIdx.x / 32 % 2 ? words[lane % 32] : 0x5a5a5a5a;
}

inline uint64_t amdgcn_ballot(bool vote) {
  uint64_t own = __ballot_sync(~0u, vote), other = 0x5a5a5a5a;
  return threadIdx.x % 64 < 32 ? other << 32 | own : own << 32 | other;
}

inline unsigned amdgcn_increment(unsigned* counter, unsigned last) {
  return emulator::update(counter, [&](unsigned old) { return old >= last ? 0 : old + 1; });
}

#define __builtin_amdgcn_ds_bpermute amdgcn_bpermute
#define __builtin_amdgcn_ballot_w64 amdgcn_ballot
#define __builtin_amdgcn_atomic_inc32(counter, last, order, scope) amdgcn_increment(counter, last)
#define __builtin_amdgcn_wave_barrier() emulator::wait(emulator::kAtWarp)
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_exp2f(x) (x < -126 ? 0 : exp2f(x))
#define __builtin_nontemporal_load(address) *(address)
#define __builtin_assume(condition)
