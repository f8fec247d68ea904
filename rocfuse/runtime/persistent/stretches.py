"""Which launches of a plan run together, as the phases of one launch."""

from collections.abc import Iterator, Sequence

from rocfuse.runtime.format.manifest import Launch, Persistent
from rocfuse.runtime.format.tasks import MOST_TASKS

_MOST_PHASES = 4096


def stretches_of(launches: Sequence[Launch], persistent: Persistent | None) -> Iterator[range]:
    """Divide the launches, by their numbers. A stretch of one is an ordinary launch."""
    start, tasks, changed = 0, 0, set[str | int]()
    for number, launch in enumerate(launches):
        phase = persistent.phases.get(launch.kernel) if persistent else None
        if not persistent or not phase or launch.grid[0] > persistent.most_tiles:
            yield from filter(None, (range(start, number), range(number, number + 1)))
            start, tasks, changed = number + 1, 0, set()
            continue
        is_full = number - start == _MOST_PHASES or tasks + launch.grid[0] >= MOST_TASKS
        # A buffer that two phases write could not be checked after each.
        untouched = (*(launch.args[n] for n in phase.settled), *launch.outputs)
        if is_full or not changed.isdisjoint(untouched):
            yield from filter(None, [range(start, number)])
            start, tasks, changed = number, 0, set()
        tasks += launch.grid[0]
        changed.update(launch.outputs)
    yield from filter(None, [range(start, len(launches))])
