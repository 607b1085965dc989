// The `forward` of an editing or filtering layer by itself: stores what the fused step would see.

KERNEL rewrite(const RowArgs args) {
  const Row& row = shared().row;
  auto is_used = [&] { return row.active != 0; };
  const Workspace* workspace = scan_slot(args, Place(args.blocks), false, is_used);
  if (!workspace || !row.running() || !is_used()) return;

  const Plan& plan = row.plan;
  float top = open_view(row.logits, row.active & kEditingLayers, plan.scale, plan.detail,
                        workspace->sampled)
                  .value;
  bool finite = fabsf(top) < INF;
  if (finite) {
    filter_early();
    filter_late();
  }
  float temperature = plan.temperature;
  float shift = finite && temperature != 1 && fabsf(top) > kShiftFrom * temperature ? top : 0;
  Logit* logits = const_cast<Logit*>(global(row.logits));
  __syncthreads();
  visit_tiles(
      0, row.tiles, [](int tile) { return tile; },
      [&](const Span& span, int id) {
#pragma unroll
        for (int j = 0; j < kSpan; ++j) {
          float z = (span.z[j] - shift) / temperature;
          // Beside a +inf, which wins, no other logit may become one.
          if (span.z[j] < INF && top == INF) z = span.z[j];
          if (id + j < row.vocab) logits[id + j] = to_logit(z);
        }
      });
}
