"""The architectures to test on, and the selftest's builder of modules from Python functions."""

from rocfuse.checking.selftest.graphs import graph, main_graph, tensor

__all__ = ["ARCHITECTURES", "graph", "main_graph", "tensor"]

ARCHITECTURES = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201")
