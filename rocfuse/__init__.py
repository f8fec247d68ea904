"""rocfuse: a fusion compiler for AMD GPUs."""

from rocfuse.errors import Error

__all__ = ["Error"]
