// What the filters that depend on the entropy need to know about the kept set.
#ifndef ENTROPY_CUH
#define ENTROPY_CUH

// A token's depth is -log2 of its weight. The entropy in bits is log2(mass) + mean.
struct Depths {
  float mass, mean, mean_square;
};

// The whole block: the mass of the kept set, and the moments of a drawn token's depth.
NOINLINE Depths measure_depths() {
  constexpr float kDeepest = 64;  // no sum can tell that deeper tokens are missing
  Weigher weigher = view_weigher();
  float mass = 0, sum = 0, squares = 0;
  visit_listed(0, list_tiles(weigher.value_at(0x1p-64f)), [&](const Span& span, int) {
    Span weights, products;
#pragma unroll
    for (int j = 0; j < kSpan; ++j) {
      float exponent = weigher.exponent(span.z[j]), depth = fminf(-exponent, kDeepest);
      weights.z[j] = exp2_fast(exponent);
      products.z[j] = weights.z[j] * depth;
      squares += products.z[j] * depth;
    }
    mass += span_sum(weights), sum += span_sum(products);
  });
  mass = block_sum(mass);
  return {mass, __fdividef(block_sum(sum), mass), __fdividef(block_sum(squares), mass)};
}

#endif
