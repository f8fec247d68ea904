"""Graphs of PyTorch's ATen operators, as plain data, to `hip` ops. It never imports torch."""
