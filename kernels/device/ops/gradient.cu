// The gradient of a row's logits, from those of its token's log-prob and of its entropy.
//
// With probabilities q and entropy H, a kept token's logit moves the log-prob by ([it is the token]
// - q) / T, and the entropy by -q (log q + H) / T. The set stays as it is, so no other logit moves
// either. A clipped token has what the others leave of p, and passes its share on to all that top-p
// has measured.

#include "ops/policy.cuh"
#include "ops/vectors.cuh"

INLINE bool holds(const Bounds& bounds, float z, int id) {
  Token last = bounds.last;
  return (z >= bounds.floor) & ((z > last.value) | ((z == last.value) & (id <= last.id)));
}

// Any thread calls the functions of this struct.
struct Slopes {
  float top, scale, log2_mass;
  float of_token, base, per_bit;  // a kept token's slope is q (base + per_bit log2 q)

  INLINE Slopes(const Policy& policy, float of_log_prob, float of_entropy)
      : top(policy.top), scale(policy.scale), log2_mass(policy.log_mass * kLog2E) {
    float unit = scale * kLn2;
    of_token = of_log_prob * unit, of_entropy *= unit;
    base = -(of_token + of_entropy * policy.entropy), per_bit = -of_entropy * kLn2;
  }

  INLINE float log2_q(float z) const { return fmaxf(fmaf(z - top, scale, -log2_mass), -128); }
  INLINE float per_q(float bits) const { return fmaf(per_bit, bits, base); }

  // Of a kept token, but for `of_token`.
  INLINE float of(float z) const { return exp2_fast(log2_q(z)) * per_q(log2_q(z)); }
};

// Any thread: the slope of any token of a row with a clipped token, but for `Slopes::of_token`.
NOINLINE float slope_beside_clipped(const Policy* saved, Slopes slopes, float z, int id) {
  const Policy& policy = *global(saved);
  Token last = policy.kept.last;
  float passed = slopes.per_q(log2f(policy.clipped));
  if (policy.token == last.id) passed += slopes.of_token / policy.clipped;
  bool before = holds({-INF, {last.value, last.id - 1}}, z, id);
  float share = policy.top_p * holds(policy.measured, z, id) - before;
  return (before ? slopes.of(z) : 0) + exp2_fast(slopes.log2_q(z)) * passed * share;
}

// The whole block: reads only the listed logits, before it may overwrite them.
INLINE void write_listed(const GradientArgs& args, long long index, const Run& run, int token,
                         const Slopes& slopes) {
  int ids[kListedEach];
  float values[kListedEach];
#pragma unroll
  for (int u = 0; u < kListedEach; ++u) {
    ids[u] = listed_id(args.lists, index, u * kThreads + threadIdx.x);
    if ((ids[u] < run.first) | (ids[u] >= run.end)) ids[u] = -1;
  }
#pragma unroll
  for (int u = 0; u < kListedEach; ++u) values[u] = ids[u] < 0 ? 0 : load_value(run.logits, ids[u]);
  if (run.logits == run.output) __syncthreads();
  run.fill(0);
  __syncthreads();
#pragma unroll
  for (int u = 0; u < kListedEach; ++u)
    if (ids[u] >= 0)
      run.output[ids[u]] = to_logit(slopes.of(values[u]) + (ids[u] == token ? slopes.of_token : 0));
}

// Any thread: writes `slope(z, id)` for each logit, and `more` on top of that for `token`.
template <class Slope>
INLINE void write_slopes(Run& run, int token, float more, Slope slope) {
  run.copy([&](Vector& vector, int id) {
    float values[kPerVector];
#pragma unroll
    for (int j = 0; j < kPerVector; ++j) values[j] = slope(value_of(vector.of[j]), id + j);
    if (unsigned(token - id) < kPerVector) {
#pragma unroll
      for (int j = 0; j < kPerVector; ++j) values[j] += id + j == token ? more : 0;
    }
#pragma unroll
    for (int j = 0; j < kPerVector; ++j) vector.of[j] = to_logit(values[j]);
  });
}

KERNEL write_gradient(const GradientArgs args) {
  RowBlock place(args.blocks);
  long long index = place.index, offset = offset_of(args.groups, index);
  Logit* logits = static_cast<Logit*>(args.logits) + offset;
  Logit* output = args.output ? static_cast<Logit*>(args.output) + index * args.vocab : logits;
  Run run(logits, output, args.vocab, place.block, args.run);
  await_predecessor();
  const Policy* saved = &policy_of(args.policies, index);
  Policy policy = *saved;
  auto given = [&](void* gradients, long long stride) {
    return gradients ? static_cast<const float*>(gradients)[index * stride] : 0;
  };
  float of_log_prob = policy.token < 0 && policy.source != kNoAnswer
                          ? 0
                          : given(args.of_log_probs, args.log_probs_stride);
  float of_entropy = given(args.of_entropy, args.entropy_stride);
  if (policy.source == kFlat || (of_log_prob == 0 && of_entropy == 0)) return run.fill(0);
  if (policy.source == kNoAnswer) return run.fill(NOT_A_NUMBER);
  Slopes slopes(policy, of_log_prob, of_entropy);
  int token = policy.token;
  if (policy.source == kList) return write_listed(args, index, run, token, slopes);

  run.load();
  Bounds kept = policy.kept;
  if (policy.source == kMask || policy.clipped > 0) {
    const unsigned* mask = static_cast<unsigned*>(args.lists.masks) + index * args.mask_words;
    if (token == kept.last.id) token = -1;  // it has passed its slope on
    write_slopes(run, token, slopes.of_token, [&](float z, unsigned id) {
      if (policy.source != kMask) return slope_beside_clipped(saved, slopes, z, id);
      return id < args.vocab && mask[id / 32] >> id % 32 & 1 ? slopes.of(z) : 0;
    });
  } else if (kept.floor > -INF || kept.last.value > -INF) {
    write_slopes(run, token, slopes.of_token,
                 [&](float z, int id) { return holds(kept, z, id) ? slopes.of(z) : 0; });
  } else {
    write_slopes(run, token, slopes.of_token, [&](float z, int) { return slopes.of(z); });
  }
}
