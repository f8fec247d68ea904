"""Extents that are known only at run time, as expressions over named symbols. Needs no MLIR."""
