"""What GEMM and attention share: tiling, operands, LDS layouts, pipelining and epilogues."""
