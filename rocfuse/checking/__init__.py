"""Checking kernels without a GPU: a NumPy reference, a simulator, and their comparison."""
