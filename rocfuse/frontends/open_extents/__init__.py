"""Giving names to the `?` extents of `hip` IR, and folding the arithmetic that computes them."""
