"""The LDS of a batch of workgroups, and the asynchronous copies into it."""

from dataclasses import dataclass, replace

import numpy as np

from rocfuse.checking.simulator.addressing import Access, Runs, checked_index
from rocfuse.checking.simulator.races import RaceDetector, Touch
from rocfuse.checking.simulator.values import spread, uniform
from rocfuse.datatypes import Array

_ROW_ALIGNMENT = 256


@dataclass(frozen=True)
class LdsView:
    """What a memref in LDS is at run time."""

    name: str
    start: int
    bytes: int


class Lds:
    def __init__(self, groups: int, threads: int, static_bytes: int, dynamic_bytes: int) -> None:
        self.dynamic = LdsView("the dynamic LDS", static_bytes, dynamic_bytes)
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
        self, verb: str, view: LdsView, access: Access, index: Array, mask: Array | None
    ) -> Touch:
        size = access.dtype.itemsize
        name = f"{view.name} from byte {view.start}" if view.start else view.name
        index = checked_index(verb, name, view.bytes // size, view.start, access, index, mask)
        return Touch(view.name, index * size + view.start, access.bytes, mask)

    def load(self, touch: Touch, access: Access) -> Array:
        address, data = touch.address, self._data.view(access.dtype)
        is_in_rows = access.alignment % access.bytes == 0 and _ROW_ALIGNMENT % access.bytes == 0
        if address.shape[1] == 1 and is_in_rows:
            rows = data.reshape(len(data), -1, access.count)
            return rows.take(address.ravel() // access.bytes, axis=1).transpose(2, 0, 1)
        starts = (address + self._row_starts) // data.itemsize
        return Runs(starts[0], access.count).read(data.ravel())

    def store(self, touch: Touch, access: Access, value: Array) -> None:
        data = self._data.view(access.dtype).ravel()
        starts = spread((touch.address + self._row_starts) // data.itemsize, self._shape)[0]
        if touch.mask is not None:
            active = np.flatnonzero(spread(touch.mask, self._shape))
            value = spread(value, (len(value), *starts.shape)).reshape(len(value), -1)
            starts, value = starts.take(active), value.take(active, axis=1)
        Runs(starts, access.count).write(data, value)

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


def _restrict(touch: Touch, mask: Array) -> Touch:
    address = np.broadcast_arrays(touch.address, mask)[0]
    return replace(touch, address=address, mask=mask)
