"""The LDS of a batch of workgroups, and the asynchronous copies into it."""

from typing import Any

import numpy as np

from rocfuse.checking.simulator.addressing import Access, Region, Runs, checked_index
from rocfuse.checking.simulator.faults import Violation, first_true
from rocfuse.checking.simulator.races import RaceDetector, Touch
from rocfuse.checking.simulator.values import spread, uniform
from rocfuse.runtime.format.manifest import ALIGNMENT
from rocfuse.types.datatypes import Array

_ROW_ALIGNMENT = 256
_MOST_KNOWN_TOUCHES = 4096


class Lds:
    def __init__(
        self,
        groups: int,
        threads: int,
        static_bytes: int,
        dynamic_bytes: int,
        known_touches: dict[Any, Touch],
    ) -> None:
        self._known_touches = known_touches
        """Most accesses repeat in every workgroup and iteration; a launch checks each once."""
        self.dynamic = Region("the dynamic LDS", static_bytes, dynamic_bytes, ALIGNMENT)
        size = static_bytes + dynamic_bytes
        size += -size % _ROW_ALIGNMENT
        self.races = RaceDetector(groups, threads, size)
        self._data = np.zeros((groups, size), np.uint8)
        self._shape = (1, groups, threads)
        self._row_starts = np.arange(groups).reshape(1, -1, 1) * size
        self._closed_groups = uniform(0)
        """How many groups of asynchronous copies each thread has made."""
        self._in_flight: list[tuple[Touch, Array]] = []
        """Each copy, and the number of its group in each thread."""

    def touch(
        self, verb: str, view: Region, access: Access, index: Array, mask: Array | None
    ) -> Touch:
        if index.shape[1] > 1 or (mask is not None and mask.shape[1] > 1):
            return _checked_touch(verb, view, access, index, mask)
        key = view, access, index.tobytes(), None if mask is None else mask.tobytes()
        if (touch := self._known_touches.get(key)) is None:
            touch = _checked_touch(verb, view, access, index, mask)
            if len(self._known_touches) < _MOST_KNOWN_TOUCHES:
                self._known_touches[key] = touch
        return touch

    def load(self, touch: Touch) -> Array:
        data = self._data.view(touch.access.dtype)
        if touch.address.shape[1] == 1:
            return touch.runs_in_one_workgroup.read(data)
        starts = (touch.address + self._row_starts) // data.itemsize
        return Runs(starts[0], touch.access.items).read(data.ravel())

    def store(self, touch: Touch, value: Array) -> None:
        data = self._data.view(touch.access.dtype).ravel()
        starts = spread((touch.address + self._row_starts) // data.itemsize, self._shape)[0]
        if touch.mask is not None:
            active = np.flatnonzero(spread(touch.mask, self._shape))
            value = spread(value, (len(value), *starts.shape)).reshape(len(value), -1)
            starts, value = starts.take(active), value.take(active, axis=1)
        Runs(starts, touch.access.items).write(data, value)

    def start_copy(self, touch: Touch) -> None:
        self.races.write(touch, is_asynchronous=True)
        self._in_flight.append((touch, self._closed_groups))

    def close_copy_group(self, mask: Array | None) -> None:
        self._closed_groups = self._closed_groups + (1 if mask is None else mask)

    def wait_for_copies(self, groups_left: int, mask: Array | None) -> None:
        """Land each active thread's closed groups, but for the `groups_left` newest."""
        waiting, self._in_flight = self._in_flight, []
        for touch, group in waiting:
            due = group < self._closed_groups - groups_left
            if mask is not None:
                due = due & mask
            if due.all():
                self.races.land(touch)
                continue
            started = uniform(True, np.bool_) if touch.mask is None else touch.mask
            if (landing := started & due).any():
                self.races.land(_restrict(touch, landing))
            if (staying := started & ~due).any():
                self._in_flight.append((_restrict(touch, staying), group))

    def require_no_copies(self) -> None:
        for touch, _ in self._in_flight:
            problem = f"the kernel ends before the wait for an asynchronous copy to {touch.name}"
            raise Violation(problem, *(() if touch.mask is None else first_true(touch.mask)[1:]))


def _restrict(touch: Touch, mask: Array) -> Touch:
    address = np.broadcast_arrays(touch.address, mask)[0]
    return Touch(touch.name, touch.access, address, mask)


def _checked_touch(
    verb: str, view: Region, access: Access, index: Array, mask: Array | None
) -> Touch:
    index = checked_index(verb, view, access, index, mask)
    return Touch(view.name, access, index * access.dtype.itemsize + view.start, mask)
