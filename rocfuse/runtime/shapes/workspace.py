"""Buffer planning: intermediates that are never alive together share memory."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

Key = TypeVar("Key")

ALIGNMENT = 256
"""A whole number of cache lines on every target."""


@dataclass(frozen=True)
class Lifetime:
    bytes: int
    first: int
    last: int
    """Launch numbers, both included: a launch's results never share with its inputs."""


def plan_workspace(lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """Return each buffer's offset and the total size. The largest are placed first, lowest."""
    offsets: dict[Key, int] = {}
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)
    total = 0
    for name, life in sorted(lifetimes.items(), key=lambda item: -item[1].bytes):
        launches = range(life.first, life.last + 1)
        offset = 0
        for start, end in sorted({span for launch in launches for span in taken[launch]}):
            if offset + life.bytes <= start:
                break
            offset = max(offset, -(-end // ALIGNMENT) * ALIGNMENT)
        offsets[name], span = offset, (offset, offset + life.bytes)
        total = max(total, span[1])
        for launch in launches:
            taken[launch].append(span)
    return offsets, total


def offsets_of(stack: Iterable[tuple[str, int, Sequence[str]]]) -> tuple[dict[str, int], int]:
    """The same in a given order. Each buffer comes with its size, and those that it lies above."""
    offsets: dict[str, int] = {}
    ends: dict[str, int] = {}
    for name, size, beneath in stack:
        offset = 0
        for other in beneath:
            if ends[other] > offset:
                offset = ends[other]
        if size:
            offsets[name] = offset = offset + -offset % ALIGNMENT
        else:
            offsets[name] = 0
        ends[name] = offset + size
    return offsets, max(ends.values(), default=0)
