"""Kernels with known answers, to try a GPU with. Running a bundle of them needs no MLIR."""
