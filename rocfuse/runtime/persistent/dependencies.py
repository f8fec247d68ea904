"""Which tiles of a phase must wait for which tiles of the phase before it."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np

from rocfuse.runtime.format.manifest import Footprint, Launch, Phase
from rocfuse.runtime.shapes.resolving import LaunchList
from rocfuse.types.datatypes import Array

MOST_GROUPS_AWAITED = 30
"""The lanes of one wave poll a tile's counters, and two of those are for older phases."""


class Groups(NamedTuple):
    """Tiles that hold up the same later tiles are a group, and share a counter."""

    of_tile: Array
    """Each earlier tile's group, or -1 if it holds up none."""
    awaited: Array
    """For each later tile and each group, whether the one waits for the other."""


class Dependencies:
    """Equal layers have the same pairs of phases, so each pair is worked out once."""

    def __init__(self, phases: Mapping[str, Phase], plan: LaunchList) -> None:
        self._phases, self._plan = phases, plan
        self._known: dict[object, Groups | None] = {}

    def between(self, earlier: Launch, later: Launch) -> Groups | None:
        """None if every tile has to wait for the whole of the earlier phase."""
        pairs = []
        for a, b in self._hazards(earlier, later):
            first, second = self._footprint(earlier, a), self._footprint(later, b)
            if first is None or second is None or earlier.args[a] != later.args[b]:
                return None
            pairs.append((first, second))
        if not pairs:
            return Groups(np.full(earlier.grid[0], -1), np.zeros((later.grid[0], 0), np.bool_))
        if (key := tuple(pairs)) not in self._known:
            self._known[key] = _grouped(np.logical_or.reduce([_overlaps(*x) for x in pairs]))
        return self._known[key]

    def _footprint(self, launch: Launch, position: int) -> Footprint | None:
        footprints = self._phases[launch.kernel].footprints
        return next((x for x in footprints if x.argument == position), None)

    def _hazards(self, earlier: Launch, later: Launch) -> Iterator[tuple[int, int]]:
        """The positions of arguments that share memory, which at least one of the two writes."""
        written, rewritten = ({*x.outputs, *x.scratch} for x in (earlier, later))
        for (first, a), (second, b) in product(_buffers(earlier), _buffers(later)):
            if (a in written or b in rewritten) and (a == b or self._plan.overlap(a, b)):
                yield first, second


def _buffers(launch: Launch) -> list[tuple[int, str]]:
    return [(position, arg) for position, arg in enumerate(launch.args) if isinstance(arg, str)]


def _overlaps(earlier: Footprint, later: Footprint) -> Array:
    """For each later tile and each earlier one, whether they can touch the same element."""
    starts, ends = (np.array(x)[:, np.newaxis] for x in (later.starts, later.ends))
    overlaps: Array = np.maximum(starts, earlier.starts) < np.minimum(ends, earlier.ends)
    return overlaps


def _grouped(needs: Array) -> Groups | None:
    numbers: dict[bytes, int] = {}
    of_tile = [numbers.setdefault(x.tobytes(), len(numbers)) if x.any() else -1 for x in needs.T]
    awaited = needs[:, [of_tile.index(number) for number in range(len(numbers))]]
    if needs.all() or awaited.sum(axis=1).max() > MOST_GROUPS_AWAITED:
        return None
    return Groups(np.array(of_tile), awaited)
