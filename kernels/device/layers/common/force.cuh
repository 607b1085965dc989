#include "core/shared.cuh"
#include "scan/source.cuh"

// Any thread: leaves only some tokens of the span from `id` on, whose logits become 0. With
// `keeps`, only one that was banned does. A NaN stays, so that the row still fails.
NOINLINE Span force_tokens(Span span, int id, const int* tokens, int count, bool keeps) {
  unsigned forced = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    int token = tokens[i];
    if (unsigned(token - id) < kSpan && token < readable_end(shared().row.vocab, token))
      forced |= 1 << (token - id);
  }
#pragma unroll
  for (int j = 0; j < kSpan; ++j) {
    float z = span.z[j];
    if (z == z) span.z[j] = !(forced >> j & 1) ? -INF : keeps && z > -INF ? z : 0;
  }
  return span;
}
