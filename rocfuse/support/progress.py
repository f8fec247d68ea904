"""How long work says where it is."""

import time
from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Told what is being done, how many parts of that are done, and of how many (0 if unknown).

It is called in the thread that asked for the work.
"""

_QUIET_SECONDS = 15
"""The least time before a log's first line, and between two. Short work thus logs nothing."""


def silent(activity: str, done: int, total: int) -> None:
    """The Progress of a caller that does not watch."""


def logged(write: Callable[[str], object], clock: Callable[[], float] = time.monotonic) -> Progress:
    """A Progress that gives `write` a line now and then, for where a bar cannot be redrawn."""
    start = last = clock()

    def report(activity: str, done: int, total: int) -> None:
        nonlocal last
        if (now := clock()) - last >= _QUIET_SECONDS:
            last, count = now, f": {done} of {total}" if total else ""
            write(f"{activity}{count} ({now - start:.0f} s so far)")

    return report
