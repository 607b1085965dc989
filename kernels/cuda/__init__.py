"""The CUDA back end: what launches the kernels."""
