"""Buffers that the phases of a persistent kernel hand to each other."""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np

from rocfuse.checking.simulator.addressing import Access
from rocfuse.checking.simulator.batch import Batch
from rocfuse.checking.simulator.faults import Violation
from rocfuse.checking.simulator.scratch import Record, ScratchBuffer, Touches, touches_of
from rocfuse.types.datatypes import Array


class _Overlap(NamedTuple):
    buffer: "SharedBuffer"
    distance: int
    """How many bytes further on in the workspace the other one of the two starts."""


class _Reads(Record):
    """One workgroup's reads, and a range that holds them all."""

    def __init__(self, size: int) -> None:
        super().__init__(size, "read")
        self.low, self.high = size, -1


class SharedBuffer(ScratchBuffer):
    """It remembers each workgroup's reads, since a later phase may write what several have read.

    It has its own copy of its elements, which outlives whatever takes its place in the workspace.
    """

    def __init__(self, name: str, data: Array, written: Array) -> None:
        super().__init__(name, 0, data, written)
        self._reads_of: dict[int, _Reads] = defaultdict(partial(_Reads, data.size))
        self._displaced: list[_Overlap] = []
        self._lost_to = np.zeros(data.size, np.bool_)

    def displace(self, earlier: "SharedBuffer", distance: int) -> None:
        """This buffer starts `distance` bytes after an earlier one, and overwrites part of it."""
        self._displaced.append(_Overlap(earlier, distance))

    def load(self, batch: Batch, access: Access, index: Array, mask: Array | None) -> Array:
        own = self._reads = self._reads_of[batch.workgroups.item()]
        value = super().load(batch, access, index, mask)
        self._require_kept(touches := touches_of(batch, access, index, mask), "read")
        own.low = int(touches.offsets.min(initial=own.low))
        own.high = int(touches.offsets.max(initial=own.high))
        return value

    def store(self, batch: Batch, access: Access, index: Array, value: Array) -> None:
        self._reads = self._reads_of[batch.workgroups.item()]
        super().store(batch, access, index, value)
        touches = touches_of(batch, access, index, batch.mask)
        self._require_kept(touches, "write")
        for reads in self._reads_near(touches):
            self._require_order(batch, "write", touches, reads)
        for earlier, distance in self._displaced:
            earlier._overwrite(batch, touches, self.dtype.itemsize, distance)

    def _overwrite(self, batch: Batch, touches: Touches, itemsize: int, distance: int) -> None:
        for byte in range(0, itemsize, self.dtype.itemsize):
            offsets = (touches.offsets * itemsize + distance + byte) // self.dtype.itemsize
            inside = (offsets >= 0) & (offsets < self._lost_to.size)
            own = Touches(*(column[inside] for column in touches._replace(offsets=offsets)))
            for record in (self._writes, *self._reads_near(own)):
                self._require_order(batch, "reuse", own, record)
            self._lost_to[own.offsets] = True

    def _reads_near(self, touches: Touches) -> list[_Reads]:
        if not touches.offsets.size:
            return []
        low, high = int(touches.offsets.min()), int(touches.offsets.max())
        return [x for x in self._reads_of.values() if x.low <= high and low <= x.high]

    def _require_kept(self, touches: Touches, verb: str) -> None:
        if (lost := self._lost_to[touches.offsets]).any():
            offset, group, thread, _ = (int(column[lost.argmax()]) for column in touches)
            problem = f"race: {verb} of offset {offset} of {self.name}"
            raise Violation(f"{problem}, whose memory a later phase has reused", group, thread)
