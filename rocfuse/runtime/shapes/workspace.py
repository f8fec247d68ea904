"""Buffer planning: intermediates that are never alive together share memory."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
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


def offsets_of(
    stack: Iterable[tuple[str, int, Sequence[str]]],
    sizes: Mapping[int, int],
    unused: Container[str],
) -> tuple[dict[str, int], int]:
    """The same in a given order. Each buffer comes with its size's key, and those beneath it."""
    offsets: dict[str, int] = {}
    ends: dict[str, int] = {}
    for name, key, beneath in stack:
        offset = 0
        for other in beneath:
            if (end := ends[other]) > offset:
                offset = end
        if name not in unused and (size := sizes[key]):
            offsets[name] = offset = offset + -offset % ALIGNMENT
            ends[name] = offset + size
        else:
            offsets[name], ends[name] = 0, offset
    return offsets, max(ends.values(), default=0)
