"""Attention in one kernel, from the parts of the contraction schedule."""
