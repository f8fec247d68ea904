"""Which launches of a plan run together, as the phases of one launch."""

from collections.abc import Iterator, Sequence

from rocfuse.runtime.format.manifest import Launch, Persistent

MOST_PHASES = 4096
_MOST_ROUNDS = 8
"""A launch with more tiles for each workgroup hardly feels its start, and is dealt out faster."""


def stretches_of(launches: Sequence[Launch], persistent: Persistent | None) -> Iterator[range]:
    """Divide the launches, by their numbers. A stretch of one is an ordinary launch."""
    start, changed = 0, set[str | int]()
    for number, launch in enumerate(launches):
        phase = persistent.phases.get(launch.kernel) if persistent else None
        if not persistent or not phase or launch.grid[0] > _MOST_ROUNDS * persistent.workgroups:
            yield from filter(None, (range(start, number), range(number, number + 1)))
            start, changed = number + 1, set()
            continue
        # What a phase loads before its wait must be settled, and `check` sees a result only once.
        settled = (*(launch.args[n] for n in phase.early), *launch.outputs)
        if number - start == MOST_PHASES or not changed.isdisjoint(settled):
            yield range(start, number)
            start, changed = number, set()
        changed.update(launch.outputs)
    yield from filter(None, [range(start, len(launches))])
