"""The table that tells the persistent kernel what to do.

Tasks are listed in the order of the launches, and workgroups claim them in that order. So whatever
a task waits for has been claimed by a workgroup that is running, however few of those there are.

A task waits for the tiles that it needs of the phase before, and for all of every older phase.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rocfuse.runtime.format.manifest import Launch, Persistent
from rocfuse.runtime.format.tasks import LEAVERS, NO_COUNTER, Field
from rocfuse.runtime.persistent.dependencies import Dependencies
from rocfuse.runtime.shapes.resolving import LaunchList
from rocfuse.types.datatypes import Array


@dataclass(frozen=True, eq=False)
class Table:
    launches: Sequence[Launch]
    tasks: Array
    waits: Array
    """These are the first of the values, and the arguments follow them."""
    counters: int

    @property
    def task_count(self) -> int:
        return len(self.tasks) - 1

    @cached_property
    def phases(self) -> Array:
        """The phase of each task."""
        return np.repeat(range(len(self.launches)), [x.grid[0] for x in self.launches])

    def values(self, address_of: Callable[[int, int], int]) -> Array:
        """`address_of` is asked for each buffer, by its phase and its position in that launch.

        It gives the number of a buffer that is passed, since no address is so small.
        """
        arguments = [
            address_of(phase, position) if isinstance(arg, str) else arg
            for phase, launch in enumerate(self.launches)
            for position, arg in enumerate(launch.args)
        ]
        return np.concatenate([self.waits, np.array(arguments, np.int64)])

    def numbers(self, workgroups: int, is_timed: bool) -> tuple[int, ...]:
        """The integers among the kernel's own arguments."""
        return self.task_count, self.counters, workgroups, int(is_timed)


def table_of(plan: LaunchList, stretch: range, persistent: Persistent) -> Table:
    builder = _Builder(persistent, plan)
    for number in stretch:
        builder.add(plan.launches[number])
    return builder.finish()


class _Builder:
    def __init__(self, persistent: Persistent, plan: LaunchList) -> None:
        self._kinds = {name: kind for kind, name in enumerate(persistent.phases)}
        self._dependencies, self._plan = Dependencies(persistent.phases), plan
        self._launches: list[Launch] = []
        self._tasks: list[Array] = []
        self._follows_whole: list[bool] = []
        """For each phase, whether it waits for all of the one before."""
        self._waits: list[int] = []
        self._counters, self._arguments = LEAVERS + 1, 0

    def add(self, launch: Launch) -> None:
        phase, tasks = len(self._tasks), np.full((launch.grid[0], len(Field)), NO_COUNTER, np.int32)
        tasks[:, Field.KIND], tasks[:, Field.TILE] = self._kinds[launch.kernel], range(len(tasks))
        tasks[:, Field.VALUES] = self._arguments
        waits = tasks[:, Field.WAITS : Field.WAIT_COUNT + 1]
        groups = self._dependencies.between(self._launches[-1], launch, self._plan) if phase else None
        if groups is None:
            waits[:] = self._listed(self._all_up_to(phase - 1))
        else:
            first, counted = self._new_counters(groups.awaited.shape[1]), groups.of_tile >= 0
            self._tasks[-1][counted, Field.GROUP_COUNTER] = first + groups.of_tile[counted]
            counts, older = np.bincount(groups.of_tile[counted]), self._all_up_to(phase - 2)
            for row in {x.tobytes(): x for x in groups.awaited}.values():
                own = [_wait(first + n, counts[n]) for n in np.flatnonzero(row)]
                waits[(groups.awaited == row).all(axis=1)] = self._listed([*own, *older])
        self._launches.append(launch)
        self._tasks.append(tasks)
        self._follows_whole.append(groups is None)
        self._arguments += len(launch.args)

    def finish(self) -> Table:
        tasks = np.concatenate([*self._tasks, np.full((1, len(Field)), -1, np.int32)])
        tasks[:, Field.NUMBER] = range(len(tasks))
        tasks[:, Field.VALUES] += len(self._waits)
        return Table(self._launches, tasks, np.array(self._waits, np.int64), self._counters)

    def _all_up_to(self, phase: int) -> list[int]:
        """The waits that show this phase and all before it to be done.

        A tile with no work may skip its waits, but the first tile of a phase never does.
        """
        if phase < 0:
            return []
        phases = [phase] if self._follows_whole[phase] else [phase, phase - 1]
        return [self._whole(self._tasks[n]) for n in phases]

    def _whole(self, tasks: Array) -> int:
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
