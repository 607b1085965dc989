// The `forward` of an editing or filtering layer by itself: stores what the fused step would see.

#include "scan/launch.cuh"
#include "select/view.cuh"

KERNEL rewrite(const RowArgs args) {
  const Row& row = shared().row;
  auto is_used = [&] { return row.active != 0; };
  const Workspace* workspace = scan_slot(args, RowBlock(args.blocks), false, is_used);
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
  for (int t = threadIdx.x; t < row.tiles; t += kThreads) shared().tile_queue[t] = t;
  __syncthreads();
  visit_queued(0, row.tiles, [&](const Span& span, int id) {
#pragma unroll
    for (int j = 0; j < kSpan; ++j) {
      // Beside a +inf, which wins, no other logit may become one.
      float z = top == INF ? span.z[j] : (span.z[j] - shift) / temperature;
      if (id + j < row.vocab) logits[id + j] = to_logit(z);
    }
  });
}
