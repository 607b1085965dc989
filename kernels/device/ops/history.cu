// The repetition penalty for callers who keep their own histories.

#include "ops/operator.cuh"
#include "ops/repetition.cuh"
#include "ops/vectors.cuh"

// The whole block: sets bit `id - first` of `bits` for each of the row's first `length` ids that
// lies from `first` up to `end`. With `kNegativeEnds`, a negative id ends the history.
template <bool kNegativeEnds>
INLINE void mark_history(const HistoryArgs& args, long long index, int length, int first, int end,
                         unsigned* bits) {
  constexpr int kEach = 4;
  const char* history = static_cast<const char*>(args.history) + index * args.history_stride;
  for (int w = threadIdx.x; w * 32 < end - first; w += kThreads) bits[w] = 0;
  __syncthreads();
  for (int start = 0; start < length; start += kEach * kThreads) {
    long long ids[kEach];
    int stop = length;
#pragma unroll
    for (int u = 0; u < kEach; ++u) {
      int place = start + u * kThreads + threadIdx.x;
      ids[u] = place >= length ? -1
               : args.wide_ids ? reinterpret_cast<const long long*>(history)[place]
                               : reinterpret_cast<const int*>(history)[place];
    }
    if (kNegativeEnds) {
#pragma unroll
      for (int u = 0; u < kEach; ++u)
        if (ids[u] < 0) stop = min(stop, int(start + u * kThreads + threadIdx.x));
      length = block_min(stop);
    }
#pragma unroll
    for (int u = 0; u < kEach; ++u) {
      bool in_history = start + u * kThreads + int(threadIdx.x) < length && ids[u] >= 0;
      unsigned bit = ids[u] - first;
      if (in_history && ids[u] >= first && ids[u] < end) atomicOr(&bits[bit / 32], 1u << bit % 32);
    }
  }
  __syncthreads();
}

// One block per row: the bitmap that `RepetitionLayer` reads.
KERNEL mark_seen(const HistoryArgs args) {
  long long index = blockIdx.x;
  Cell cell(args, kPositionColumn, index);
  await_predecessor();
  cell.load();
  int length = max(0ll, min(cell.value(), (long long)args.history_width));
  unsigned* bits = static_cast<unsigned*>(args.output) + index * (args.vocab / 32);
  mark_history<false>(args, index, length, 0, args.vocab, bits);
}

// Any thread: penalises the logits whose bit is set in `seen`, one at a time, since few are.
INLINE void penalize_vector(Vector& vector, unsigned seen, float penalty) {
  for (; seen; seen &= seen - 1) {
    int place = __ffs(seen) - 1;
    Logit x = vector.of[0];
#pragma unroll
    for (int j = 1; j < kPerVector; ++j) x = j == place ? vector.of[j] : x;
    x = to_logit(repeat_penalty(value_of(x), penalty));
#pragma unroll
    for (int j = 0; j < kPerVector; ++j) vector.of[j] = j == place ? x : vector.of[j];
  }
}

// Copies the logits, and penalises on the way. Each block marks the history's ids that lie in its
// run in shared memory.
KERNEL penalize_once(const HistoryArgs args) {
  RowBlock place(args.blocks);
  long long index = place.index;
  Logit* output = static_cast<Logit*>(args.output) + index * args.vocab;
  Run run(row_logits(args, index), output, args.vocab, place.block, args.run);
  await_predecessor();
  run.load();
  Cell cell(args, kPenaltyColumn, index);
  cell.load();
  unsigned* bits = reinterpret_cast<unsigned*>(shared_memory + (kSharedBytes + 15) / 16 * 16);
  mark_history<true>(args, index, args.history_width, run.first, run.end, bits);
  float penalty = __int_as_float(cell.value());
  if (!is_penalty(penalty)) penalty = NOT_A_NUMBER;
  run.copy([&](Vector& vector, int id) {
    unsigned bit = id - run.first;
    penalize_vector(vector, bits[bit / 32] >> bit % 32 & ((1 << kPerVector) - 1), penalty);
  });
}
