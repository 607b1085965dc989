// The whole block: removes the tokens whose weight is below `min_p` times the best one's.
INLINE void keep_min_p(float min_p) { raise_floor(view_weigher().value_at(min_p)); }

struct MinPLayer : Layer {
  static INLINE void filter(const Row& row) { keep_min_p(row.state.min_p.min_p); }
};

struct LateMinPLayer : Layer {
  static INLINE void filter(const Row& row) {
    float min_p = row.state.late_min_p.min_p, floor = view_weigher().value_at(min_p);
    narrow([&](Kept& kept) {
      kept.floor = fmaxf(kept.floor, floor);
      // At a tiny temperature, the clipped value rounds to the whole one.
      if (kept.clipped_weight < min_p) kept.clipped_value = -INF;
    });
  }
};
