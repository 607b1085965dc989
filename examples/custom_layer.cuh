// The CUDA twin of `GreenListLayer.edit` in custom_layer.py.

__device__ unsigned scramble(unsigned x, unsigned salt) {
  x = x * 0x2c1b3c6du + salt;
  return (x ^ x >> 16) * 0x297a2d39u;
}

// Once per row and step: the previous token and the key choose the green list.
__device__ unsigned prepare(const Request& request) {
  return scramble(scramble(request.last_token(), request.fields.key), 0);
}

// For every logit: six instructions. A quarter of the tokens are green.
__device__ float edit(float logit, int token, const Request& request, unsigned list) {
  return scramble(token, list) < 1u << 30 ? logit + request.fields.strength : logit;
}
