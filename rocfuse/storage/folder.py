"""Where the cache and the tuning database live."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """`ROCFUSE_CACHE_DIR`, or `~/.cache/rocfuse`. It may not exist yet, or be writable."""
    if chosen := os.environ.get("ROCFUSE_CACHE_DIR"):
        return Path(chosen).absolute()
    try:
        return Path.home() / ".cache" / "rocfuse"
    except RuntimeError:
        return Path("/nonexistent/.cache/rocfuse")  # a user with no home: writing only warns
