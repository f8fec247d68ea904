"""Kernels that take each row in order: scans, sorts and non-maximum suppression."""
