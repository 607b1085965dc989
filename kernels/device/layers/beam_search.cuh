#include "core/layer.cuh"

// Beam search has no part in the sampling step. Its kernels are in beam_search.cu.
struct BeamSearchLayer : Layer {};
