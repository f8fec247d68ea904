"""Kernels in which each element of a result is computed by itself."""
