"""The torch back end, for any device. It makes the same draws as the kernels."""
