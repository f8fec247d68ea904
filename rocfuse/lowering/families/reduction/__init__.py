"""Kernels in which several threads share each sum."""
