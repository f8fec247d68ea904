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
from rocfuse.runtime.persistent.dependencies import Dependencies, Groups, hazards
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
        self._phases, self._plan = persistent.phases, plan
        self._kinds = {name: kind for kind, name in enumerate(persistent.phases)}
        self._dependencies = Dependencies(persistent.phases)
        self._launches: list[Launch] = []
        self._tasks: list[Array] = []
        self._follows_whole: list[bool] = []
        """For each phase, whether it waits for all of the one before."""
        self._waits: list[int] = []
        self._counters, self._arguments = TICKETS + 1, persistent.arguments

    def add(self, launch: Launch) -> None:
        tasks, groups = self._new_tasks(self._kinds[launch.kernel], launch.grid[0]), None
        if self._launches:
            shared = list(hazards(self._launches[-1], launch, self._plan))
            groups = self._dependencies.between(self._launches[-1], launch, shared)
            older = self._phases[launch.kernel].older
            self._set_waits(tasks, groups, bool(older))
            if any(x.later_position in older for x in shared):
                tasks[:, Field.OLDER_WAITS] = tasks[:, Field.WAIT_COUNT]
        # Each counter must be seen at its full count, or the last task could clear it too soon.
        waiting = tasks[:1] if groups is None else tasks
        waiting[:, Field.IDLE_WAITS] = waiting[:, Field.WAIT_COUNT]
        self._launches.append(launch)
        self._tasks.append(tasks)
        self._follows_whole.append(groups is None)

    def finish(self) -> Table:
        self._set_waits(last := self._new_tasks(len(self._kinds), 1), None, has_older=False)
        fields, waits = np.concatenate([*self._tasks, last]), np.array(self._waits, np.int64)
        return Table(self._launches, fields, waits, self._counters, self._arguments)

    def _new_tasks(self, kind: int, tiles: int) -> Array:
        tasks = np.zeros((tiles, len(Field)), np.int32)
        tasks[:, Field.KIND], tasks[:, Field.TILE] = kind, range(tiles)
        tasks[:, [Field.PHASE_COUNTER, Field.GROUP_COUNTER]] = NO_COUNTER
        return tasks

    def _set_waits(self, tasks: Array, groups: Groups | None, has_older: bool) -> None:
        """These are the tasks of the next phase."""
        last, listed = len(self._tasks) - 1, tasks[:, Field.FIRST_WAIT : Field.WAIT_COUNT + 1]
        if groups is None and not has_older:
            listed[:] = self._listed(self._all_up_to(last))
            return
        older = self._all_up_to(last - 1)
        tasks[:, Field.OLDER_WAITS] = len(older) if has_older else 0
        if groups is None:
            listed[:] = self._listed([*older, self._whole(last)])
            return
        first, counted = self._new_counters(groups.awaited.shape[1]), groups.of_tile >= 0
        self._tasks[last][counted, Field.GROUP_COUNTER] = first + groups.of_tile[counted]
        counts = np.bincount(groups.of_tile[counted])
        for row in {x.tobytes(): x for x in groups.awaited}.values():
            own = [_wait(first + n, counts[n]) for n in np.flatnonzero(row).tolist()]
            listed[(groups.awaited == row).all(axis=1)] = self._listed([*older, *own])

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
