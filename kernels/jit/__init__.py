"""Assembles, compiles and loads the CUDA sources of `kernels/device`."""
