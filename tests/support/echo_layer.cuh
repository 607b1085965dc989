// The CUDA twin of `EchoLayer` in test_user_layers.py. `Row` is also a name in the kernels.
struct Row {
  int place;
};

__device__ float edit(float logit, int token, const Request& request) {
  Row row = {(token + request.position) % 4};
  logit = fmaxf(logit, -1) + request.tables.ramp[row.place];
  return token == request.last_token(1) ? logit + request.fields.echo : logit;
}
