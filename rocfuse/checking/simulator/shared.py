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


class SharedBuffer(ScratchBuffer):
    """It remembers each workgroup's reads, since a later phase may write what several have read.

    It has its own copy of its elements, which outlives whatever takes its place in the workspace.
    """

    def __init__(self, name: str, data: Array, written: Array) -> None:
        super().__init__(name, 0, data, written)
        self._reads_of: dict[int, Record] = defaultdict(partial(Record, data.size, "read"))
        self._displaced: list[_Overlap] = []
        self._lost_to = np.zeros(data.size, np.bool_)

    def displace(self, earlier: "SharedBuffer", distance: int) -> None:
        """This buffer starts `distance` bytes after an earlier one, and overwrites part of it."""
        self._displaced.append(_Overlap(earlier, distance))

    def load(self, batch: Batch, access: Access, index: Array, mask: Array | None) -> Array:
        self._reads = self._reads_of[batch.workgroups.item()]
        value = super().load(batch, access, index, mask)
        self._require_kept(touches_of(batch, access, index, mask), "read")
        return value

    def store(self, batch: Batch, access: Access, index: Array, value: Array) -> None:
        self._reads = self._reads_of[batch.workgroups.item()]
        super().store(batch, access, index, value)
        touches = touches_of(batch, access, index, batch.mask)
        self._require_kept(touches, "write")
        for reads in self._reads_of.values():
            self._require_order(batch, "write", touches, reads)
        for earlier, distance in self._displaced:
            earlier._overwrite(batch, touches, self.dtype.itemsize, distance)

    def _overwrite(self, batch: Batch, touches: Touches, itemsize: int, distance: int) -> None:
        for byte in range(0, itemsize, self.dtype.itemsize):
            offsets = (touches.offsets * itemsize + distance + byte) // self.dtype.itemsize
            inside = (offsets >= 0) & (offsets < self._lost_to.size)
            own = Touches(*(column[inside] for column in touches._replace(offsets=offsets)))
            for record in (self._writes, *self._reads_of.values()):
                self._require_order(batch, "reuse", own, record)
            self._lost_to[own.offsets] = True

    def _require_kept(self, touches: Touches, verb: str) -> None:
        if (lost := self._lost_to[touches.offsets]).any():
            offset, group, thread, _ = (int(column[lost.argmax()]) for column in touches)
            problem = f"race: {verb} of offset {offset} of {self.name}"
            raise Violation(f"{problem}, whose memory a later phase has reused", group, thread)
