"""Runs a kernel's target IR on the CPU, with NumPy across lanes, and stops at what is wrong."""
