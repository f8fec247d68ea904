"""The names of the words that a Program with state keeps on the device beside it."""

FAILED = "rocfuse.failed"
"""An i64 that kernels set on bad data. While it is set, no run advances the state."""
DEFAULT_CAPACITY = 4096
"""The rows that a cache has room for, unless its length is given a range."""


def length_buffer(symbol: str) -> str:
    """The i64 that holds the value of a cache's length."""
    return f"rocfuse.length.{symbol}"
