"""Starting another Python process, and setting up one of our own."""

import gc
import os
import sys

_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000


def child_environment(**settings: str) -> dict[str, str]:
    """The child imports what this process does, even if rocfuse is only on `sys.path`."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **settings}


def collect_rarely() -> None:
    """Collect less often. By default, the collector scans a large module's ops again and again."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
