"""What the passes share: their base class, their registry and their view of kernels."""
