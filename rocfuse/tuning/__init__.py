"""The search for configs. Building candidates needs no GPU, and measuring them no MLIR."""
