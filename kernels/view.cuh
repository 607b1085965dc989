// The kept set of a row, and passes over it. One block does all of this, after the scan.
//
// A pass reads only the tiles whose maximum shows that they matter. Filters work by narrowing:
// `raise_floor`, `keep_through` and `keep_from`. Unless it says otherwise, a function here is
// called by the whole block, and returns the same to every thread.

INLINE Weigher view_weigher() { return Weigher(shared().view.top, shared().view.scale); }

// Starts a view from the scan's summaries, with every token kept. Returns the row's maximum (a NaN
// if there is one), and with `kBestId` the lowest id that has it.
NOINLINE Token open_view(const Logit* logits, unsigned edits, float scale, Detail detail,
                         const Summary* summaries) {
  Shared& sh = shared();
  int tiles = sh.row.tiles;
  Token best = {-INF, kIntMax};
  __syncthreads();
#pragma unroll 2
  for (int t = threadIdx.x; t < tiles; t += kThreads) {
    Summary summary = global(summaries)[t];
    sh.tiles[t] = summary;
    if (summary.top > best.value) best.id = __float_as_int(summary.mass);
    best.value = max_nan(best.value, summary.top);
  }
  float top = block_max(best.value);
  if (threadIdx.x == 0) {
    sh.view = {logits, edits, top, scale, false, detail == kMass};
    sh.kept = {{-INF, kIntMax}, -1, 0, 0, -INF, {INF, 0}};
  }
  if (detail == kBestId) return {top, block_min(best.value == top ? best.id : kIntMax)};
  if (detail == kMass) {
    Weigher weigher(top, scale);
    for (int t = threadIdx.x; t < tiles; t += kThreads)
      sh.tiles[t].mass *= weigher(sh.tiles[t].top);
  }
  __syncthreads();
  return {top, -1};
}

// Any thread: whether the token (z, id) ranks at or before `place`.
INLINE bool ranks_within(float z, int id, Token place) {
  return z > place.value || (z == place.value && id <= place.id);
}

// One whole warp: a tile as the view shows it, with -inf for every token that is out.
NOINLINE Span read_span(int id) {
  const Shared& sh = shared();
  Span span = unpack(load_span(sh.view.logits, sh.row.vocab, id));
  if (sh.view.edits) span = apply_edits(span, sh.view.edits, id);
  if (!sh.view.narrowed) return span;
  Kept kept = sh.kept;
  if (kept.last.value > -INF) {
#pragma unroll
    for (int j = 0; j < kSpan; ++j)
      if (!ranks_within(span.z[j], id + j, kept.last)) span.z[j] = -INF;
  }
  if (unsigned(kept.clipped_id - id) < kSpan) {
#pragma unroll
    for (int j = 0; j < kSpan; ++j)
      if (id + j == kept.clipped_id) span.z[j] = kept.clipped_value;
  }
  if (kept.floor > -INF) {
#pragma unroll
    for (int j = 0; j < kSpan; ++j)
      if (span.z[j] < kept.floor) span.z[j] = -INF;
  }
  if (kept.first.value < INF) {
#pragma unroll
    for (int j = 0; j < kSpan; ++j)
      if (ranks_within(span.z[j], id + j + 1, kept.first)) span.z[j] = -INF;
  }
  return span;
}

// Any thread: the weights of a span of the view.
INLINE Span kept_weights(const Span& span, int id, const Weigher& weigher) {
  const Kept& kept = shared().kept;
  Span weights = weigh(span, weigher);
  if (unsigned(kept.clipped_id - id) < kSpan) {
#pragma unroll
    for (int j = 0; j < kSpan; ++j)
      if (id + j == kept.clipped_id && span.z[j] > -INF) weights.z[j] = kept.clipped_weight;
  }
  return weights;
}

INLINE int span_id(int tile) { return tile * kTile + lane() * kSpan; }

// One whole warp: asks for the listed tiles `begin`, `begin + kWarps` and so on below `end`.
NOINLINE void prefetch_listed(int begin, int end) {
  const Shared& sh = shared();
#pragma unroll 1
  for (int i = begin; i < end; i += kWarps)
    prefetch_tile(sh.view.logits, sh.row.vocab, sh.view.edits, span_id(sh.listed[i]));
}

// Deals the listed tiles from `begin` to `end` out to the warps. A whole warp calls
// `visit(span, id)` for each, with every lane's span of the view and its first id. No barrier.
template <class Visit>
INLINE void visit_listed(int begin, int end, Visit visit) {
  constexpr int kReach = (kAhead + 1) * kWarps;
#pragma unroll 1
  for (int i = begin + warp(), ahead = i + kWarps; i < end; ahead = i + kReach, i += kWarps) {
    if (ahead < end) prefetch_listed(ahead, min(i + kReach, end));
    int id = span_id(shared().listed[i]);
    visit(read_span(id), id);
  }
}

// Lists, in id order, the tiles that may hold a kept token of at least `floor`, and returns their
// number. With `clear_others`, the rest lose their mass.
NOINLINE int list_tiles(float floor, bool clear_others = false) {
  Shared& sh = shared();
  int tiles = sh.row.tiles, groups = (tiles + 31) / 32;
  floor = fmaxf(fmaxf(floor, sh.kept.floor), -kFloatMax);
  for (int group = warp(); group < groups; group += kWarps) {
    int t = group * 32 + lane();
    bool chosen = false;
    if (t < tiles) {
      float top = sh.tiles[t].top;
      chosen = top >= floor &&
               (ranks_within(top, t * kTile, sh.kept.last) || t == sh.kept.clipped_id >> 8);
      if (!chosen && clear_others) sh.tiles[t].mass = 0;
    }
    unsigned bits = __ballot_sync(kAllLanes, chosen);
    if (lane() == 0) sh.chosen_tiles[group] = bits;
  }
  __syncthreads();
  auto chosen_before = [&](int group) {
    int count = 0;
    for (int g = lane(); g < group; g += 32) count += __popc(sh.chosen_tiles[g]);
    return __reduce_add_sync(kAllLanes, count);
  };
  for (int group = warp(); group < groups; group += kWarps) {
    unsigned bits = sh.chosen_tiles[group];
    int place = chosen_before(group) + __popc(bits & ((1u << lane()) - 1));
    if (bits >> lane() & 1) sh.listed[place] = group * 32 + lane();
  }
  int count = chosen_before(groups);
  __syncthreads();
  return count;
}
static_assert(kTile == 1 << 8);

// Brings every tile's mass up to date with the kept set, and the maximum of each that has any.
NOINLINE void measure() {
  Shared& sh = shared();
  if (sh.view.measured) return;
  Weigher weigher = view_weigher();
  visit_listed(0, list_tiles(-INF, true), [&](const Span& span, int id) {
    Summary summary = {warp_max(span_max(span)),
                       warp_sum(span_sum(kept_weights(span, id, weigher)))};
    if (lane() == 0) sh.tiles[id / kTile] = summary;
  });
  publish(sh.view.measured, true);
}

// The weight of the whole kept set.
NOINLINE double kept_mass() {
  measure();
  double sum = 0;
  for (int t = threadIdx.x; t < shared().row.tiles; t += kThreads) sum += shared().tiles[t].mass;
  return block_sum(sum);
}

template <class Change>
INLINE void narrow(Change change) {
  Shared& sh = shared();
  __syncthreads();
  if (threadIdx.x == 0) {
    change(sh.kept);
    sh.view.narrowed = true;
    sh.view.measured = false;
  }
  __syncthreads();
}

// Removes the tokens below `floor`.
INLINE void raise_floor(float floor) {
  narrow([&](Kept& kept) { kept.floor = fmaxf(kept.floor, floor); });
}

// Removes the tokens that rank before `first`.
INLINE void keep_from(Token first) {
  narrow([&](Kept& kept) { kept.first = first; });
}

// Removes the tokens that rank after `last`, a kept token. If `weight` is above 0, that is all the
// weight that `last` keeps.
INLINE void keep_through(Token last, float weight = 0) {
  narrow([&](Kept& kept) {
    kept.last = last;
    kept.floor = -INF;  // implied from now on, and the clipped value may lie below it
    if (weight > 0) {
      kept.clipped_id = last.id;
      kept.clipped_weight = weight;
      kept.clipped_value = fminf(view_weigher().value_at(weight), last.value);
    }
  });
}
