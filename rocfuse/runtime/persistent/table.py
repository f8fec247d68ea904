"""The table of tasks that tells the persistent kernel what to do.

Tasks are listed in the order of the launches. A workgroup claims the next one when it starts, so
whatever it waits for belongs to a workgroup that has started too, however few of them fit at once.

A task waits for the tiles that it needs of the phase before, and for all of every older phase.
The last task waits for all others, and leaves the counters at zero for the next launch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rocfuse.runtime.format.manifest import Launch, Persistent
from rocfuse.runtime.format.tasks import NO_COUNTER, TICKETS, Field, task_words
from rocfuse.runtime.persistent.dependencies import Dependencies, Groups
from rocfuse.runtime.shapes.resolving import LaunchList
from rocfuse.types.datatypes import Array


@dataclass(frozen=True, eq=False)
class Table:
    launches: Sequence[Launch]
    fields: Array
    """A row for each task."""
    waits: Array
    counters: int
    arguments: int

    @cached_property
    def phases(self) -> Array:
        """The phase of each task. The last task counts as a phase of its own."""
        return np.repeat(range(len(self.launches) + 1), [*(x.grid[0] for x in self.launches), 1])

    def tasks(self, address_of: Callable[[Launch, int], int]) -> Array:
        """As the kernel reads them. `address_of` is asked for each buffer, by its position."""
        room = task_words(self.arguments) - len(Field)
        arguments = np.zeros((len(self.launches) + 1, room), np.int32)
        for row, launch in zip(arguments.view(np.int64), self.launches):
            row[: len(launch.args)] = [
                address_of(launch, position) if isinstance(arg, str) else arg
                for position, arg in enumerate(launch.args)
            ]
        return np.hstack([self.fields, arguments[self.phases]])


def table_of(plan: LaunchList, stretch: range, persistent: Persistent) -> Table:
    builder = _Builder(persistent, plan)
    for number in stretch:
        builder.add(plan.launches[number])
    return builder.finish()


class _Builder:
    def __init__(self, persistent: Persistent, plan: LaunchList) -> None:
        self._persistent, self._dependencies = persistent, Dependencies(persistent.phases, plan)
        self._kinds = {name: kind for kind, name in enumerate(persistent.phases)}
        self._launches: list[Launch] = []
        self._tasks: list[Array] = []
        self._follows_whole: list[bool] = []
        """For each phase, whether it waits for all of the one before."""
        self._waits: list[int] = []
        self._counters = TICKETS + 1

    def add(self, launch: Launch) -> None:
        groups = self._dependencies.between(self._launches[-1], launch) if self._launches else None
        self._add_tasks(self._kinds[launch.kernel], launch.grid[0], launch.block[0], groups)
        self._launches.append(launch)

    def finish(self) -> Table:
        self._add_tasks(len(self._kinds), 1, self._persistent.block, None)
        fields, waits = np.concatenate(self._tasks), np.array(self._waits, np.int64)
        return Table(self._launches, fields, waits, self._counters, self._persistent.arguments)

    def _add_tasks(self, kind: int, tiles: int, threads: int, groups: Groups | None) -> None:
        tasks = np.zeros((tiles, len(Field)), np.int32)
        tasks[:, [Field.KIND, Field.THREADS]], tasks[:, Field.TILE] = (kind, threads), range(tiles)
        tasks[:, [Field.PHASE_COUNTER, Field.GROUP_COUNTER]] = NO_COUNTER
        self._fill(tasks[:, Field.FIRST_WAIT : Field.WAIT_COUNT + 1], groups)
        # Each counter must be seen at its full count, or the last task could clear it too soon.
        waiting = tasks[:1] if groups is None else tasks
        waiting[:, Field.IDLE_WAITS] = waiting[:, Field.WAIT_COUNT]
        self._tasks.append(tasks)
        self._follows_whole.append(groups is None)

    def _fill(self, spans: Array, groups: Groups | None) -> None:
        """Give each tile of the next phase the start and the number of its waits."""
        last = len(self._tasks) - 1
        if groups is None:
            spans[:] = self._listed(self._all_up_to(last))
            return
        first, counted = self._new_counters(groups.awaited.shape[1]), groups.of_tile >= 0
        self._tasks[last][counted, Field.GROUP_COUNTER] = first + groups.of_tile[counted]
        counts, older = np.bincount(groups.of_tile[counted]), self._all_up_to(last - 1)
        for row in {x.tobytes(): x for x in groups.awaited}.values():
            own = [_wait(first + n, counts[n]) for n in np.flatnonzero(row).tolist()]
            spans[(groups.awaited == row).all(axis=1)] = self._listed([*older, *own])

    def _all_up_to(self, phase: int) -> list[int]:
        """The waits that show this phase and all before it to be done.

        They rest on the first tile of each phase, which makes its waits even if it has no work.
        """
        if phase < 0:
            return []
        return [self._whole(n) for n in range(phase - (not self._follows_whole[phase]), phase + 1)]

    def _whole(self, phase: int) -> int:
        tasks = self._tasks[phase]
        if tasks[0, Field.PHASE_COUNTER] == NO_COUNTER:
            tasks[:, Field.PHASE_COUNTER] = self._new_counters(1)
        return _wait(tasks[0, Field.PHASE_COUNTER], len(tasks))

    def _new_counters(self, count: int) -> int:
        self._counters += count
        return self._counters - count

    def _listed(self, waits: list[int]) -> tuple[int, int]:
        self._waits += waits
        return len(self._waits) - len(waits), len(waits)


def _wait(counter: int, count: int) -> int:
    return int(count) << 32 | int(counter)
