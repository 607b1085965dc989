// A row's slot: reading its state, adding a token, and writing it back.

#include "core/hooks.cuh"

static_assert(sizeof(State) % 16 == 0 && sizeof(State) <= kStateBytes && kStateBytes <= 64 * 16);

// A warp moves a state with one instruction, or with two if users' layers have many fields.
constexpr int kStateParts = sizeof(State) / 16;

INLINE long long slot_of(const SlotArgs& args, int index) {
  const char* address = static_cast<const char*>(args.slots) + index * args.slot_stride;
  return args.wide_slots ? *reinterpret_cast<const volatile long long*>(address)
                         : *reinterpret_cast<const volatile int*>(address);
}

// A slot that does not exist reads as the spare one after the last, which is always free.
INLINE unsigned existing(const SlotArgs& args, unsigned long long slot) {
  return slot < args.max_batch_size ? slot : args.max_batch_size;
}

INLINE uint4* stored_state(const SlotArgs& args, long long slot) {
  return static_cast<uint4*>(args.states) + existing(args, slot) * (kStateBytes / 16);
}

// One whole warp: each lane's part of a slot's state.
INLINE uint4 load_state(const SlotArgs& args, long long slot) {
  return stored_state(args, slot)[min(unsigned(lane()), kStateParts - 1u)];
}

// Warp 0: points the block's row at a slot.
INLINE void point_at_slot(const SlotArgs& args, long long given) {
  Row& row = shared().row;
  long long slot = existing(args, given);
  if (lane() == 0) {
    row.stored = reinterpret_cast<State*>(stored_state(args, slot));
    row.slot_tables = static_cast<Tables*>(args.tables) + slot;
    row.slot_tokens = static_cast<int*>(args.tokens) + slot * args.max_seq_len;
    row.vocab = args.vocab;
    row.tiles = (args.vocab + kTile - 1) / kTile;
    row.max_seq_len = args.max_seq_len;
    row.skipped = given == -1;
  }
}

// Warp 0: gives the row what `load_state` returned.
INLINE void copy_state(uint4 part) {
  if (lane() < kStateParts) reinterpret_cast<uint4*>(&shared().row.state)[lane()] = part;
  sync_warp();
  if constexpr (kStateParts > 32) {
    Row& row = shared().row;
    if (int i = 32 + lane(); i < kStateParts)
      reinterpret_cast<uint4*>(&row.state)[i] = reinterpret_cast<uint4*>(global(row.stored))[i];
    sync_warp();
  }
}

INLINE void open_slot(const SlotArgs& args, long long slot) {
  uint4 part = load_state(args, slot);
  point_at_slot(args, slot);
  copy_state(part);
}

// The whole block: opens the slot of its row, in a kernel with one block for each.
INLINE Row& open_own_slot(const SlotArgs& args) {
  await_predecessor();
  if (warp() == 0) open_slot(args, slot_of(args, blockIdx.x));
  __syncthreads();
  return shared().row;
}

// Warp 0: writes the state back.
INLINE void store_state() {
  const Row& row = shared().row;
  sync_warp();
#pragma unroll
  for (int first = 0; first < kStateParts; first += 32)
    if (int i = first + lane(); i < kStateParts)
      reinterpret_cast<uint4*>(global(row.stored))[i] =
          reinterpret_cast<const uint4*>(&row.state)[i];
}

// Any thread: where the sum of log-probs before the output's token n is kept, for `rewind`.
INLINE float& sum_before(const Row& row, int n) {
  return row.tables().core.sums[unsigned(n) % kRewindWindow];
}

// One thread: the sequence, whose tokens are in place, now ends at `length`.
INLINE void set_length(Row& row, int length, int last_token) {
  auto& core = row.state.core;
  core.length = length;
  core.last_token = last_token;
  int n = row.generated();
  core.sums_from = max(min(core.sums_from, n), n - kRewindWindow);
}

// The whole block: adds a token to a running request, and stores the state. Meanwhile one thread
// calls `report` with the new sum of log-probs. Other warps than 0 may read the state again only
// after a barrier.
template <class Report = Idle>
INLINE void advance(int token, float log_prob, Report report = {}) {
  Row& row = shared().row;
  auto core = row.state.core;
  LayerBits observed = observers(row) & ~kCountingLayers;
  __syncthreads();
  if (threadIdx.x == 0) {
    row.tokens()[core.length] = token;
    if (core.logprobs >= 0) sum_before(row, row.generated()) = core.cum_log_prob;
    row.state.core.cum_log_prob = core.cum_log_prob + log_prob;
    set_length(row, core.length + 1, token);
    if (core.length + 1 >= row.max_seq_len) row.state.core.finish = kLength;
  }
  if (threadIdx.x == 32) report(core.cum_log_prob + log_prob);
  if (threadIdx.x == 64) count_token(row, core.uses, token, core.length);
  if (observed || core.uses & kFinishingLayers) {
    __syncthreads();
    if (observed) observe_layers(row, core.length, core.length + 1, observed);
    if (warp() == 0) {
      int reason = finish_reason(row, core.length + 1);
      if (lane() == 0) row.state.core.finish = reason;
    }
  }
  if (warp() == 0) store_state();
}

// One whole warp: why a row with these summaries has drawn no token. Only a row that fails pays.
NOINLINE int fault_of(const Summary* summaries) {
  bool has_nan = false;
#pragma unroll 1
  for (int tile = lane(); tile < shared().row.tiles; tile += 32) {
    float top = global(summaries)[tile].top;
    has_nan |= top != top;
  }
  return any_lane(has_nan) ? kNanLogits : kNoTokenLeft;
}

// The whole block: ends a running request with an error, and stores the state.
INLINE void fail(int fault) {
  auto& core = shared().row.state.core;
  __syncthreads();
  if (threadIdx.x == 0) core.finish = kError, core.fault = fault;
  if (warp() == 0) store_state();
}
