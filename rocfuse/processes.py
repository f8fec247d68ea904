"""Starting another Python process."""

import os
import sys


def child_environment(**settings: str) -> dict[str, str]:
    """The child imports what this process does, even if rocfuse is only on `sys.path`."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **settings}
