"""Matrix multiplications and convolutions, in tiles."""
