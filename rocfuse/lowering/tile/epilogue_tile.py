"""The part of a tile whose sums are in LDS at one time, on their way to the epilogue."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from rocfuse.elements.index import Index, Var, exclusive_or
from rocfuse.elements.value import Value
from rocfuse.lowering.emit.lanes import at_lane, contiguous_runs
from rocfuse.lowering.emit.memory import Memory
from rocfuse.lowering.tile.tiling import Tiling
from rocfuse.targets.architectures import VECTOR_BYTES, Architecture
from rocfuse.targets.banks import BANK_BYTES
from rocfuse.types.datatypes import DType

_CHUNKS_IN_BANKS = 8
"""Writes see 32 banks on every target."""


@dataclass(frozen=True)
class EpilogueTile:
    tiling: Tiling
    dtype: DType
    bands: int
    """How many of each wave's rows of accumulators it holds."""
    along_m: bool
    """Whether its lines run along M, as they should if the results' memory does."""
    target: Architecture

    @property
    def rows(self) -> int:
        return self.bands * self.tiling.waves_m * self.tiling.unit.m

    @property
    def size(self) -> int:
        return self.rows * self.tiling.config.n

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes

    @property
    def line_length(self) -> int:
        return self.rows if self.along_m else self.tiling.config.n

    @property
    def _chunk(self) -> int:
        return VECTOR_BYTES // self.dtype.bytes

    def place_of(self, element: Index) -> tuple[Index, Index]:
        """(m, n), for elements counted along the lines."""
        line, place = element // self.line_length, element % self.line_length
        return (place, line) if self.along_m else (line, place)

    def write(self, lds: Memory, sums: Sequence[Value], reader: Var) -> None:
        """Write the matrix unit's sums to LDS. `reader` is the lane variable of the readers."""
        thread, tiling, unit = lds.thread, self.tiling, self.tiling.unit
        with thread.below(thread.wave, tiling.waves_m * tiling.waves_n) as busy:
            for number, total in enumerate(sums):
                m, n = tiling.corner(busy, *divmod(number, tiling.tiles_n))
                places = (unit.d(thread.lane, slot) for slot in range(unit.d_slots))
                cells = [self._cell(m + i, n + j, reader) for i, j in places]
                for first, count in contiguous_runs(cells):
                    lds.store_vector(total.slice(first, count), cells[first])

    def read(self, lds: Memory, m: Index, n: Index, lane: Var) -> Value:
        cell, width = self._cell(m, n, lane), min(lane.extent, self._chunk)
        starts = (at_lane(cell, lane, first) for first in range(0, lane.extent, width))
        return Value.join([lds.load_vector(start, width) for start in starts])

    def _cell(self, m: Index, n: Index, reader: Var) -> Index:
        """The offset is swizzled, so that neither writes nor reads have bank conflicts."""
        line, place = (n, m) if self.along_m else (m, n)
        length, size = self.line_length, self._chunk
        choices = math.gcd(length // size, _CHUNKS_IN_BANKS)
        if length % size or choices == 1:
            return line * length + place
        line_step, chunks = self._footprint()
        key = line // line_step * chunks
        row_of_banks = self.target.lds_banks * BANK_BYTES // self.dtype.bytes
        # A reader of two chunks needs the lowest bit to change with each row of banks. Where every
        # lane writes a line of its own, that must not cancel the lowest bit of the line.
        is_by_lane = line_step * chunks == 1
        if reader.extent > size and not (is_by_lane and length == row_of_banks):
            key = line % 4 * 2 + line // 4 % 2 if is_by_lane and length > row_of_banks else key
            key = exclusive_or(key, (line * length + place) // row_of_banks, 2)
        return line * length + exclusive_or(place // size, key, choices) * size + place % size

    def _footprint(self) -> tuple[int, int]:
        """For one write of accumulators, the distance between its lines and the chunks in each."""
        order = -1 if self.along_m else 1
        places = (self.tiling.unit.d(lane, 0)[::order] for lane in range(self.tiling.threads))
        (line, place), (next_line, _) = next((a, b) for a, b in pairwise(places) if a[0] != b[0])
        return next_line - line, place // self._chunk + 1
