"""The oracle: every op in NumPy, written from its specification and apart from the lowering."""
