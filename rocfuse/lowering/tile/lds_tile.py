"""How one slice of an operand lies in LDS, and how a wave reads its fragments from there."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rocfuse.elements.index import ZERO, Index
from rocfuse.elements.value import Value
from rocfuse.lowering.emit import lanes
from rocfuse.lowering.emit.memory import Memory
from rocfuse.lowering.tile.swizzle import Access, Swizzle, find_swizzle
from rocfuse.targets.architectures import VECTOR_BYTES, Architecture, round_up
from rocfuse.targets.banks import BANK_BYTES
from rocfuse.targets.matrix_units import LaneMap, MatrixUnit
from rocfuse.types.datatypes import DType

_TRANSPOSED_SLOTS = 4
"""The number of elements that one of AMD's transposing reads gives a lane."""


@dataclass(frozen=True)
class Fragment:
    """The part of a matrix that one wave multiplies at once."""

    layout: LaneMap
    slots: int


@dataclass(frozen=True)
class Writes:
    """The first of the vectors that each thread writes."""

    place: Callable[[int], tuple[int, int]] | None
    """Maps a thread's number to a row and k. It is None if the lanes fill LDS in order."""
    count: int


@dataclass(frozen=True)
class LdsTile:
    rows: int
    depth: int
    dtype: DType
    k_major: bool
    """Whether its lines run along the rows, so that reads have to transpose."""
    unit: MatrixUnit
    target: Architecture
    fragment: Fragment
    writes: Writes
    """The swizzle is chosen for these, and for reads of that fragment."""

    @property
    def lines(self) -> int:
        return self.depth if self.k_major else self.rows

    @property
    def pitch(self) -> int:
        return round_up(self.rows if self.k_major else self.depth, VECTOR_BYTES // self.dtype.bytes)

    @property
    def size(self) -> int:
        return self.lines * self.pitch

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes

    def cell(self, stage: Index, row: Index, k: Index) -> Index:
        line, place = self._oriented(row, k)
        return stage * self.size + self._swizzled(line * self.pitch + place, line)

    def place_of(self, cell: Index) -> tuple[Index, Index]:
        """The row and k of a cell of the first stage."""
        plain = self._swizzled(cell, cell // self.pitch)
        return self._oriented(plain // self.pitch, plain % self.pitch)

    def read(self, lds: Memory, stage: Index, row: Index, k: Index, fragment: Fragment) -> Value:
        """Read this lane's part of the matrix at (`row`, `k`)."""
        backend, reads = lds.thread.backend, self.reads(fragment, lds.thread.lane)
        cells = [(self._cell_to_read(stage, row + i, k + j), count) for i, j, count in reads]
        if self.k_major or self.unit.instruction == "mma.sync":
            pointers = (lds.pointer(cell) for cell, _ in cells)
            return Value.join([backend.read_matrices(x, transposed=self.k_major) for x in pointers])
        return Value.join([lds.load_vector(cell, count) for cell, count in cells])

    def _cell_to_read(self, stage: Index, row: Index, k: Index) -> Index:
        return self.cell(stage, row, k)

    def reads(self, fragment: Fragment, lane: Any) -> list[tuple[Any, Any, int]]:
        """List the row, k and number of elements that the lane names in each instruction."""
        layout, full = fragment.layout, VECTOR_BYTES // self.dtype.bytes
        if self.unit.instruction == "mma.sync":
            # Each quarter of the slots is one 8-row matrix, and the fourth's corner is a sum.
            bits = (lane // 8 % 2, layout(0, full // 4)), (lane // 16, layout(0, full // 2))
            row, k = (sum(bit * origin[axis] for bit, origin in bits) for axis in (0, 1))
            return [(row, k + lane % 8, full) if self.k_major else (row + lane % 8, k, full)]
        if self.k_major:
            # Sixteen lanes name the pieces of four lines, and each gets one row's four elements.
            count = _TRANSPOSED_SLOTS
            corners = (layout(lane // 16 * 16, slot) for slot in range(0, fragment.slots, count))
            return [(row + lane % 4 * count, k + lane % 16 // 4, count) for row, k in corners]
        places = (layout(0, slot) for slot in range(fragment.slots))
        runs = lanes.contiguous_runs([ZERO + (row * 2 * self.pitch + k) for row, k in places])
        return [
            (*layout(lane, first + start), min(full, count - start))
            for first, count in runs
            for start in range(0, count, full)
        ]

    def _oriented(self, a: Any, b: Any) -> tuple[Any, Any]:
        """Convert a row and k to a line and a place in it, or back."""
        return (b, a) if self.k_major else (a, b)

    def _swizzled(self, cell: Index, line: Index) -> Index:
        chunk = self._swizzle.chunk_bytes // self.dtype.bytes
        return self._swizzle.moved(cell // chunk, line) * chunk + cell % chunk

    @cached_property
    def _swizzle(self) -> Swizzle:
        size, wave = self.dtype.bytes, range(self.target.wave_size)

        def access(places: list[tuple[int, int]], count: int, is_write: bool) -> Access:
            oriented = itertools.starmap(self._oriented, places)
            return Access(tuple((line, x * size) for line, x in oriented), count * size, is_write)

        reads = [self.reads(self.fragment, lane)[0] for lane in wave]
        accesses = [access([(row, k) for row, k, _ in reads], reads[0][2], is_write=False)]
        if self.writes.place is not None:
            places = list(map(self.writes.place, wave))
            accesses.append(access(places, self.writes.count, is_write=True))
        chunk = max(BANK_BYTES, accesses[0].bytes, self.writes.count * size)
        return find_swizzle(self.pitch * size, self.lines, chunk, tuple(accesses), self.target)
