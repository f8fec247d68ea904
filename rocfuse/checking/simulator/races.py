"""Finds LDS races, reads of unwritten LDS, and uses of an asynchronous copy before it lands.

Threads run in lockstep here, so a missing barrier would not change a result. Instead each cell of
LDS records which thread has written it and which have read it since the last barrier, and while
waves are skewed, also between the last two. The record is as small as the accesses so far allow:
one row stands for all workgroups until they differ, and a cell is 16 bytes until an access splits
one.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rocfuse.checking.simulator.addressing import Access, Runs
from rocfuse.checking.simulator.faults import Violation, first_true
from rocfuse.checking.simulator.values import spread
from rocfuse.types.datatypes import Array

# Any other entry is a thread's id plus 1.
_NOBODY = 0
_UNWRITTEN = -1
_IN_FLIGHT = -2
_SEVERAL = -3

_MOST_UNRECORDED_READS = 256
_ONE_BARRIER = "one barrier between, and skewed waves need two"


class _Cells(NamedTuple):
    """A Touch as positions in the record, and the thread that touches each."""

    positions: Array
    threads: Array


@dataclass
class Touch:
    """The bytes from `address` that each thread in `mask` accesses."""

    name: str
    access: Access
    address: Array
    mask: Array | None
    cells_in_one_row: dict[int, _Cells] = field(default_factory=dict)
    """A cache, by the size of a cell."""

    @cached_property
    def runs_in_one_workgroup(self) -> Runs:
        return Runs(self.address[0, 0] // self.access.dtype.itemsize, self.access.items)


class RaceDetector:
    def __init__(self, groups: int, threads: int, size: int) -> None:
        self._groups = groups
        self._size = size
        self._ids = np.arange(1, threads + 1, dtype=np.int16)
        self._cell_bytes = 16
        self._writer = np.full((1, size // 16), _UNWRITTEN, np.int16)
        self._reader = np.zeros_like(self._writer)
        self._unrecorded_reads: list[_Cells] = []
        """Most reads meet a barrier before any write, and so never need to reach `_reader`."""
        self._kept: Array | None = None
        """While waves are skewed, the writers and readers from before the last barrier."""

    def read(self, touch: Touch, by_whole_wave: bool = False) -> None:
        cells = self._locate(touch)
        writers = self._writer.take(cells.positions)
        if np.count_nonzero(writers):
            wrong = writers != _NOBODY
            if not by_whole_wave:
                wrong &= writers != cells.threads
            self._refuse(touch, cells, wrong, writers, "read", "wrote")
        self._check_kept(touch, cells, "read", by_whole_wave)
        if by_whole_wave:
            cells = _Cells(cells.positions, np.full_like(cells.threads, _SEVERAL))
        self._unrecorded_reads.append(cells)
        if len(self._unrecorded_reads) > _MOST_UNRECORDED_READS:
            self._record_reads()

    def write(self, touch: Touch, is_asynchronous: bool = False) -> None:
        cells = self._locate(touch)
        self._record_reads()
        readers = self._reader.take(cells.positions)
        if np.count_nonzero(readers):
            wrong = (readers != _NOBODY) & (readers != cells.threads)
            self._refuse(touch, cells, wrong, readers, "write", "read")
        writers = self._writer.take(cells.positions)
        if np.count_nonzero(writers):
            wrong = (writers != _NOBODY) & (writers != _UNWRITTEN) & (writers != cells.threads)
            self._refuse(touch, cells, wrong, writers, "write", "wrote")
        self._check_kept(touch, cells, "write", by_whole_wave=False)
        self._writer.put(cells.positions, cells.threads)
        writers = self._writer.take(cells.positions)
        self._refuse(touch, cells, writers != cells.threads, writers, "write", "wrote")
        if is_asynchronous:
            self._writer.put(cells.positions, _IN_FLIGHT)

    def land(self, touch: Touch) -> None:
        """An asynchronous copy has been waited for, and now counts as its thread's write."""
        cells = self._locate(touch)
        self._writer.put(cells.positions, cells.threads)

    def barrier(self, arrived: Array) -> None:
        """`arrived` flags the workgroups in which every thread passes a barrier."""
        if arrived.all():
            self._unrecorded_reads.clear()
            np.minimum(self._writer, _NOBODY, out=self._writer)
            may_shrink = len(self._writer) > 1 and self._kept is None
            if may_shrink and (self._writer == self._writer[0]).all():
                self._writer = self._writer[:1].copy()
            self._reader = np.zeros_like(self._writer)
        elif arrived.any():
            self._refine(self._groups, self._cell_bytes)
            self._record_reads()
            self._writer[arrived] = np.minimum(self._writer[arrived], _NOBODY)
            self._reader[arrived] = _NOBODY

    def keep_for_another_barrier(self, groups: Array) -> None:
        """In these workgroups, the coming barrier orders only what was kept at the last one."""
        if groups.any():
            rows = self._rows_of(groups)
            self._record_reads()
            if self._kept is None:
                self._kept = np.zeros((2, *self._writer.shape), np.int16)
            self._kept[:, rows] = np.maximum(self._writer[rows], _NOBODY), self._reader[rows]

    def drop_kept(self, groups: Array) -> None:
        if groups.all():
            self._kept = None
        elif groups.any() and self._kept is not None:
            rows = self._rows_of(groups)
            self._kept[:, rows] = _NOBODY

    def _rows_of(self, groups: Array) -> Array | slice:
        if groups.all():
            return slice(None)
        self._refine(self._groups, self._cell_bytes)
        return groups

    def _check_kept(self, touch: Touch, cells: _Cells, verb: str, by_whole_wave: bool) -> None:
        if self._kept is None:
            return
        for record, past in zip(self._kept, ("wrote", "read") if verb == "write" else ("wrote",)):
            others = record.take(cells.positions)
            if np.count_nonzero(others):
                wrong = (others != _NOBODY) & (by_whole_wave | (others != cells.threads))
                self._refuse(touch, cells, wrong, others, verb, past, _ONE_BARRIER)

    def _locate(self, touch: Touch) -> _Cells:
        if len(self._writer) == 1 and (known := touch.cells_in_one_row.get(self._cell_bytes)):
            return known
        address, width = touch.address, touch.access.bytes
        rows = max(len(self._writer), address.shape[1])
        low_bits = int(np.bitwise_or.reduce(address, axis=None))
        self._refine(rows, math.gcd(self._cell_bytes, width, low_bits))
        shape = (1, rows, len(self._ids))
        if rows > 1:
            address = address + np.arange(rows).reshape(1, rows, 1) * self._size
        first = spread(address // self._cell_bytes, shape).ravel()
        threads = np.tile(self._ids, rows)
        if touch.mask is not None:
            active = spread(touch.mask, shape).ravel()
            first, threads = first[active], threads[active]
        span = width // self._cell_bytes
        cells = _Cells(np.add.outer(np.arange(span), first).ravel(), np.tile(threads, span))
        if rows == 1:
            touch.cells_in_one_row[self._cell_bytes] = cells
        return cells

    def _refine(self, rows: int, cell_bytes: int) -> None:
        if rows == len(self._writer) and cell_bytes == self._cell_bytes:
            return
        self._record_reads()
        copies, parts = rows // len(self._writer), self._cell_bytes // cell_bytes
        self._writer = self._writer.repeat(parts, axis=1).repeat(copies, axis=0)
        self._reader = self._reader.repeat(parts, axis=1).repeat(copies, axis=0)
        if self._kept is not None:
            self._kept = self._kept.repeat(parts, axis=2).repeat(copies, axis=1)
        self._cell_bytes = cell_bytes

    def _record_reads(self) -> None:
        if not self._unrecorded_reads:
            return
        positions = np.concatenate([cells.positions for cells in self._unrecorded_reads])
        threads = np.concatenate([cells.threads for cells in self._unrecorded_reads])
        self._unrecorded_reads.clear()
        before = self._reader.take(positions)
        self._reader.put(positions, threads)
        shared = self._reader.take(positions) != threads
        shared |= (before != _NOBODY) & (before != threads)
        self._reader.put(positions[shared], _SEVERAL)

    def _refuse(
        self,
        touch: Touch,
        cells: _Cells,
        wrong: Array,
        others: Array,
        verb: str,
        past: str,
        between: str = "no barrier between",
    ) -> None:
        if not np.count_nonzero(wrong):
            return
        (at,) = first_true(wrong)
        group, byte = divmod(int(cells.positions[at]) * self._cell_bytes, self._size)
        place, other = f"byte {byte} of {touch.name}", int(others[at])
        if other == _UNWRITTEN:
            problem = f"read of unwritten memory at {place}"
        elif other == _IN_FLIGHT:
            problem = f"{verb} of {place} before the wait for its asynchronous copy"
        else:
            who = "other threads" if other == _SEVERAL else f"thread {other - 1}"
            problem = f"LDS race: {verb} of {place}, which {who} {past} with {between}"
        raise Violation(problem, group, int(cells.threads[at]) - 1)
