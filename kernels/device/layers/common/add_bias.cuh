#include "core/row.cuh"

// Adds a bias. A bias of -inf is a mask: it removes even a logit of +inf.
INLINE float add_bias(float z, float bias) { return bias == -INF ? min_nan(z, -INF) : z + bias; }
