// The start of every kernel that reads one row of logits per slot.

#include "core/slot.cuh"
#include "scan/scan.cuh"

// Thread 0: gives the row its inputs.
INLINE void point_at_inputs(const RowArgs& args, long long index) {
  Row& row = shared().row;
  row.logits = static_cast<const Logit*>(args.logits) + index * args.row_stride;
  row.reference = static_cast<const Logit*>(args.reference) + index * args.row_stride;
  row.bitmask = static_cast<const unsigned*>(args.bitmask) + index * args.bitmask_stride;
  row.bitmask_words = args.bitmask_words;
}

// Thread 0, after `open_slot`: gives the row its inputs, and plans its step.
INLINE void open_inputs(const RowArgs& args, long long index, bool wants_probs) {
  point_at_inputs(args, index);
  plan_request(shared().row, args.layers, wants_probs);
}

// The whole block: opens the row and scans the block's share of it, if its request is running and
// `wanted()`, which `Shared::scanned` records. Then every thread calls `meanwhile()`, while others
// may still scan. Returns the row's workspace to the last block to finish, and null to the others.
template <class Wanted, class Meanwhile = Idle>
INLINE Workspace* scan_slot(const RowArgs& args, RowBlock place, bool wants_probs, Wanted wanted,
                            Meanwhile meanwhile = {}) {
  ScanRange range(args.vocab, place.block, args.blocks);
  const Logit* logits = static_cast<const Logit*>(args.logits) + place.index * args.row_stride;
  // The slot seldom changes while the previous kernel ends. If it is read before that, the state
  // can be loaded at the same time as the slot is read for certain.
  long long guess = warp() == 0 ? slot_of(args, place.index) : 0;
  if (threadIdx.x == 0) point_at_inputs(args, place.index);
  await_predecessor();
  Batch batch;
  if (warp() == 0) {
    long long slot = slot_of(args, place.index);
    uint4 state = load_state(args, guess);
    batch = begin_scan(logits, args.vocab, range);
    point_at_slot(args, guess);
    if (slot != guess) state = load_state(args, slot), point_at_slot(args, slot);
    copy_state(state);
    if (lane() == 0) plan_request(shared().row, args.layers, wants_probs);
  } else {
    batch = begin_scan(logits, args.vocab, range);
  }
  __syncthreads();
  Workspace* workspace = static_cast<Workspace*>(args.workspace) + place.index;
  bool scans = shared().row.running() && wanted();
  if (threadIdx.x == 0) shared().scanned = scans;
  if (scans) scan(range, batch, workspace);
  meanwhile();
  // Every block counts itself, whatever it saw: with a repeated slot, blocks may see different
  // states, and the counter must still return to 0.
  unsigned* counter = static_cast<unsigned*>(args.counters) + place.index;
  return scanned_last(counter, args.blocks) ? workspace : nullptr;
}
