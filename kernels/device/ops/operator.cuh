// The start of every stateless operator: a row's parameters come from arguments, not from a slot.
//
// Each parameter is a column, which is a constant or a tensor with one cell per row. Lane c of a
// warp reads column c, so that all cells travel at once.

#include "core/hooks.cuh"
#include "select/log_probs.cuh"

// One row's value in a column.
struct Cell {
  unsigned long long bits;  // a constant, or an address; after `load`, the 8 bytes around it
  int shift, kind;

  // Any thread, even before `await_predecessor`.
  INLINE Cell(const ColumnArgs& args, int column, long long index)
      : bits(args.sources[column] + index * args.strides[column]),
        shift(0),
        kind(args.kinds[column]) {}

  INLINE void load() {
    if (kind == kConstantCell) return;
    shift = bits % 8 * 8;
    bits = *global(reinterpret_cast<const unsigned long long*>(bits & ~7ull));
  }

  // An integer, or the bits of a float.
  INLINE long long value() const {
    long long x = bits >> shift;
    if (kind == kFloat16Cell) return __float_as_int(half_to_float(x));
    return kind == kBfloat16Cell ? x << 16 : kind == kInt32Cell ? int(x) : x;
  }
};

// The cells of one row, spread over the lanes of a whole warp.
struct Cells {
  long long own;

  INLINE long long integer(int column) const { return shuffle(own, column); }
  INLINE float real(int column) const { return __int_as_float(shuffle(int(own), column)); }
};

INLINE const Logit* row_logits(const ColumnArgs& args, long long index) {
  return static_cast<const Logit*>(args.logits) + index * args.row_stride;
}

INLINE bool is_within(float x, float most) { return x >= 0 && x <= most; }

// The whole block: opens its row, and returns what `begin_scan` does. Meanwhile the whole of warp 0
// calls `plan(cells)`, which sets `Row::skipped` if a parameter is bad.
template <class Planner>
INLINE Batch open_row(const ColumnArgs& args, long long index, ScanRange range, Planner plan) {
  const Logit* logits = row_logits(args, index);
  Cell cell(args, warp() == 0 ? min(lane(), int(kColumns) - 1) : 0, index);
  if (threadIdx.x == 0) {
    Row& row = shared().row;
    row.logits = row.reference = logits;
    row.vocab = args.vocab;
    row.tiles = (args.vocab + kTile - 1) / kTile;
    row.active = 0;
  }
  await_predecessor();
  if (warp() == 0) cell.load();
  Batch batch = begin_scan(logits, args.vocab, range);
  if (warp() == 0) plan(Cells{cell.value()});
  __syncthreads();
  return batch;
}

// The whole block: `scanned_last` for an operator. The counters belong to the loaded program, so
// they start at 0 without a launch that clears them. The host lends them out (see `Counters`).
INLINE bool arrived_last(const ScanArgs& args, long long index) {
  static unsigned pool[kPooledCounters];
  unsigned* counters = args.counters ? static_cast<unsigned*>(args.counters) : pool;
  return scanned_last(counters + args.first_counter + index, args.blocks);
}

INLINE TopOutput top_output(const ScanArgs& args, long long index) {
  int width = max(args.logprobs, 0);
  return {static_cast<long long*>(args.top_ids) + index * width,
          static_cast<float*>(args.top_log_probs) + index * width, width};
}
