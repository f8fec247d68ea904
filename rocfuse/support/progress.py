"""How long work says where it is."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Told what is being done, how many parts of that are done, and of how many (0 if unknown).

It is called in the thread that asked for the work.
"""


def silent(activity: str, done: int, total: int) -> None:
    """The Progress of a caller that does not watch."""
