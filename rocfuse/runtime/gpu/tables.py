"""The tables of a Program's persistent kernel, in the memory of one GPU."""

import logging
import weakref
from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate

import numpy as np

from rocfuse.runtime.format.manifest import Launch, Persistent
from rocfuse.runtime.format.tasks import FLAGS_TO_A_COUNTER
from rocfuse.runtime.gpu.driver import Driver
from rocfuse.runtime.gpu.resources import Memory
from rocfuse.runtime.persistent.stretches import stretches_of
from rocfuse.runtime.persistent.table import Table, table_of
from rocfuse.runtime.shapes.resolving import LaunchList
from rocfuse.runtime.shapes.workspace import ALIGNMENT
from rocfuse.targets.architectures import round_up

log = logging.getLogger("rocfuse")

_MOST_PLANS, _MOST_BYTES = 256, 2**25
"""For the tables that are kept in case their plan comes again."""


class LoadedTable:
    """One allocation has a table's tasks, its waits, and its counters."""

    def __init__(
        self,
        driver: Driver,
        persistent: Persistent,
        table: Table,
        addresses: Mapping[str, int],
        stream: int,
    ) -> None:
        self.table, self._persistent = table, persistent
        known = {**addresses, **{name: n for n, name in enumerate(persistent.passed)}}
        tasks = table.tasks(lambda launch, position: known[str(launch.args[position])])
        self._zeros = np.zeros(table.counters * FLAGS_TO_A_COUNTER, np.int32)
        parts = tasks, table.waits, self._zeros
        *self._offsets, size = accumulate((round_up(x.nbytes, ALIGNMENT) for x in parts), initial=0)
        self.memory = Memory(driver, size, "the persistent kernel's table")
        for array, offset in zip(parts, self._offsets):
            self.memory.upload(array, stream, offset)

    def clear_counters(self, stream: int) -> None:
        self.memory.upload(self._zeros, stream, self._offsets[2])

    def launch(self, addresses: Mapping[str, int], times: int = 0) -> Launch:
        """With the address of a log for `times`, the kernel reads the clock."""
        persistent = self._persistent
        tasks, waits, counters = (self.memory.address + offset for offset in self._offsets)
        passed = (addresses.get(name, 0) for name in persistent.passed)
        args = tasks, waits, 0, times, counters, 0, self.table.counters, int(times != 0), *passed
        shape = (len(self.table.fields), 1, 1), (persistent.block, 1, 1)
        return Launch(persistent.kernel, *shape, args, (), 0, 0, persistent.dynamic_lds_bytes)


Steps = Sequence[Launch | LoadedTable]


class Tables:
    """A plan's tables stay good while only the addresses of the passed buffers change."""

    def __init__(self, driver: Driver, persistent: Persistent) -> None:
        self._driver, self._persistent = driver, persistent
        self._passed = frozenset(persistent.passed)
        self._steps: dict[Hashable, Steps] = {}
        """The most recent come last."""
        self._captured: dict[Hashable, Steps] = {}
        """A caller's graph may be replayed at any time, so its tables are never given back."""
        self._alive = weakref.WeakSet[LoadedTable]()

    def steps(
        self, plan: LaunchList, scratch: Hashable, addresses: Mapping[str, int], stream: int
    ) -> Steps:
        """`scratch` stands for the addresses of the workspace and the flags."""
        key = plan, scratch, *(addresses[name] for name in plan.given if name not in self._passed)
        is_captured = self._driver.is_capturing(stream)
        steps = self._captured.get(key, self._steps.pop(key, None))
        is_new = steps is None
        if steps is None:
            if is_captured:  # an upload would end the capture
                log.warning("no run has left a table for this capture, so its phases stay apart")
                return plan.launches
            steps = [
                self._loaded(plan, own, addresses, stream)
                if len(own) > 1
                else plan.launches[own[0]]
                for own in stretches_of(plan.launches, self._persistent)
            ]
        (self._captured if is_captured else self._steps)[key] = steps
        while is_new and len(self._steps) > 1 and self._is_overfull():
            del self._steps[next(iter(self._steps))]  # graphs keep the tables that they launch
        return steps

    def clear_counters(self, stream: int) -> None:
        for loaded in list(self._alive):
            loaded.clear_counters(stream)

    def release(self) -> None:
        for loaded in list(self._alive):
            loaded.memory.release()

    def _is_overfull(self) -> bool:
        kept = (x for steps in self._steps.values() for x in steps if isinstance(x, LoadedTable))
        return len(self._steps) > _MOST_PLANS or sum(x.memory.size for x in kept) > _MOST_BYTES

    def _loaded(
        self, plan: LaunchList, stretch: range, addresses: Mapping[str, int], stream: int
    ) -> LoadedTable:
        table = table_of(plan, stretch, self._persistent)
        loaded = LoadedTable(self._driver, self._persistent, table, addresses, stream)
        self._alive.add(loaded)
        return loaded
