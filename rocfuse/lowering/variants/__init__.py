"""Which forms a kernel with symbolic extents takes, and when each is launched."""
