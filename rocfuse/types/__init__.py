"""Element types, tensor types, symbolic extents and their limits."""
