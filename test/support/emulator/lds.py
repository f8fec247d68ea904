"""A workgroup's LDS, and the races in it.

An access is ordered before another wave's only if its own wave waited for it and then came to a
barrier that the other has passed. A load straight to LDS is unordered even with its own wave, until
that waits for it. Since any earlier use of its bytes is a fault, they can be written at once.
"""

import mmap
from typing import NamedTuple

import numpy as np
from support.emulator.errors import Fault

_MAP_NORESERVE = 0x4000


class Touch(NamedTuple):
    wave: int
    kind: str
    """It is "read", "write", or "load" for a load straight to LDS."""
    places: np.ndarray
    """The address of each byte."""


class Lds:
    def __init__(self, size):
        # tinygrad reads LDS for lanes that are off too, so any 32-bit address must be mapped.
        room = mmap.mmap(-1, 2**32 + 2**20, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        self.bytes = np.frombuffer(room, np.uint8, size)
        self.bytes[:] = 0xFF
        self._users, self._writers = np.zeros((2, size), np.uint32)
        """For each byte, a bit for each wave whose access no barrier has ordered yet."""
        self._is_loading = np.zeros(size, bool)
        self._left_open = {}
        """For each wave that has come to the barrier, the accesses that it will not order."""

    def touch(self, wave, kind, starts, size):
        if starts.size and not 0 <= starts.min() <= starts.max() <= self.bytes.size - size:
            start = starts.min() if starts.min() < 0 else starts.max()
            raise Fault(f"{size} bytes at {start} are outside the {self.bytes.size} of LDS")
        touch = Touch(wave.number, kind, (starts[..., None] + np.arange(size)).ravel())
        self._require_order(touch)
        self._mark(touch)
        if kind == "load":
            self._is_loading[touch.places] = True
        if wave.number in self._left_open:
            self._left_open[wave.number].append(touch)
        return touch

    def finish(self, touch):
        if touch.kind == "load":
            self._is_loading[touch.places] = False

    def arrive(self, wave):
        entries = (entry for queue in wave.in_flight.values() for entry in queue)
        self._left_open[wave.number] = [entry.touch for entry in entries if entry.touch]

    def has_arrived(self, wave):
        return wave.number in self._left_open

    def release(self):
        """The barrier opens."""
        self._users[:] = self._writers[:] = 0
        while self._left_open:
            for touch in self._left_open.popitem()[1]:
                self._mark(touch)

    def _mark(self, touch):
        for marks in (self._users,) if touch.kind == "read" else (self._users, self._writers):
            marks[touch.places] |= 1 << touch.wave

    def _require_order(self, touch):
        if (loading := self._is_loading[touch.places]).any():
            place = touch.places[loading.argmax()]
            raise Fault(f"LDS byte {place} is the target of a load that has not been waited for")
        marks = (self._writers if touch.kind == "read" else self._users)[touch.places]
        if (others := marks & ~np.uint32(1 << touch.wave)).any():
            place, other = touch.places[others.argmax()], int(others.max()).bit_length() - 1
            access = "write" if self._writers[place] >> other & 1 else "read"
            order = "a wait and then a barrier"
            raise Fault(f"wave {other}'s {access} of LDS byte {place} is not behind {order}")
