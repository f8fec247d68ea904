"""From accumulators to results.

No matrix unit leaves a lane holding a vector that is contiguous in the result. So the sums change
hands through LDS, a part of the tile at a time, and the epilogue then runs in registers as an
elementwise kernel would, with wide loads and stores.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from rocfuse.elements.index import ZERO, Index, Mask, Var, exclusive_or, mask_of
from rocfuse.elements.terms import Dot
from rocfuse.elements.value import Value
from rocfuse.lowering.analysis import access
from rocfuse.lowering.analysis.formulas import Formulas
from rocfuse.lowering.analysis.pairs import Pairing
from rocfuse.lowering.emit.evaluator import Point, plain_loads
from rocfuse.lowering.emit.kernel import Kernel
from rocfuse.lowering.emit.lanes import at_lane, contiguous_runs, lane_variable
from rocfuse.lowering.emit.memory import Lds, Memory
from rocfuse.lowering.emit.schedule import Share, share_of, spread_over
from rocfuse.lowering.tile.tiling import Tiling
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import VECTOR_BYTES, Architecture
from rocfuse.targets.banks import BANK_BYTES
from rocfuse.types.datatypes import DType

_FREE_LDS_BYTES = 18 * 1024
"""The tile in LDS may be this large even if the main loop needs less."""
_LOADS_IN_FLIGHT = 8
_WIDEST = 8
"""A lane that read more sums at once would meet bank conflicts."""
_CHUNKS_IN_BANKS = 8
"""This assumes 32 banks, which is what writes see on every target."""


@dataclass(frozen=True)
class EpilogueTile:
    """The part of a tile whose sums are in LDS at one time."""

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
        """Give the (m, n) of an element, counting along the lines."""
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


RowOf = Callable[[Index], tuple[Index, Mask]]
"""Maps a row that counts through the tiles to the product's, and says whether there is one."""


class Epilogue:
    def __init__(
        self,
        formulas: Formulas,
        dot: Dot,
        tiling: Tiling,
        target: Architecture,
        lds_bytes: int,
        row_of: RowOf = lambda row: (row, ()),
    ) -> None:
        self.formulas, self.dot, self.tiling, self.row_of = formulas, dot, tiling, row_of
        _, self.m, self.n = formulas.space
        if formulas.partner and tiling.config.n % (2 * formulas.partner.pairing.run):
            raise Error(f"a tile of {tiling.config.n} columns would part the epilogue's pairs")
        offset = formulas.stores[0].offset
        along_m = access.least_step(offset, self.m) < access.least_step(offset, self.n)
        counts = (count for count in range(1, tiling.tiles_m + 1) if tiling.tiles_m % count == 0)
        tiles = [EpilogueTile(tiling, dot.dtype, bands, along_m, target) for bands in counts]
        room = max(lds_bytes, _FREE_LDS_BYTES)
        self.lds_tile = next((x for x in reversed(tiles) if x.bytes <= room), tiles[0])

        along, stored = self.m if along_m else self.n, (store.term for store in formulas.stores)
        between = self.n if along_m else self.m
        self.per_channel = [
            load
            for load in plain_loads((store.term for store in formulas.stores), [dot])
            if dot.a.dtype.bytes == 1 and set(load.variables) <= {*formulas.space} - {between}
        ]
        """The biases and scales of a quantized product, which are wider than its results. They are
        loaded once for the tile, so they need not narrow the vectors."""
        streamed = (load for load in formulas.loads if load not in self.per_channel)
        widest = min(access.widest_vector(streamed, along, *stored), _WIDEST)
        per_thread = access.power_of_two_below(self.lds_tile.size // tiling.threads)
        most = math.gcd(widest, per_thread, self.lds_tile.line_length)
        aligned = target.needs_alignment
        self.lane = lane_variable(access.vector_width(offset, along, most, aligned=aligned))

    @property
    def _vectors_in_flight(self) -> int:
        space = set(self.formulas.space)
        loads = sum(space.issuperset(load.variables) for load in self.formulas.loads)
        return access.power_of_two_below(_LOADS_IN_FLIGHT // (1 + max(loads, 1)))

    def emit(
        self, kernel: Kernel, lds: Lds, corner: Mapping[Var, Index], sums: Sequence[Value]
    ) -> None:
        thread, lds_tile, lane = kernel.thread, self.lds_tile, self.lane
        staged = lds.view(0, lds_tile.dtype, lds_tile.size)
        vectors = lds_tile.size // lane.extent
        turns = access.ceil_div(vectors, thread.threads)
        together = math.gcd(turns, self._vectors_in_flight)
        count = lds_tile.bands * self.tiling.tiles_n

        def parts(batch: Index) -> list[Share]:
            return [share_of(thread, vectors, batch * together + n) for n in range(together)]

        def place(part: Share) -> tuple[Index, Index]:
            return lds_tile.place_of(part.number * lane.extent + lane.index)

        def row(turn: Index, part: Share) -> tuple[Index, Mask]:
            return self.row_of(corner[self.m] + turn * lds_tile.rows + place(part)[0])

        def point(turn: Index, part: Share) -> Point:
            moved = {self.m: row(turn, part)[0], self.n: corner[self.n] + place(part)[1]}
            return Point({**corner, **moved}, lane)

        kernel.evaluator.prefetch(self.per_channel, point(ZERO, parts(ZERO)[0]))
        with thread.repeat(self.tiling.tiles_m // lds_tile.bands) as turn:
            if turns == together:
                self._request(kernel, [point(turn, part) for part in parts(ZERO)])
            thread.barrier()
            for number in range(turn.high + 1):
                with thread.when(mask_of(turn - number, number - turn)):
                    lds_tile.write(staged, sums[number * count : (number + 1) * count], lane)
            thread.barrier()
            with thread.repeat(turns // together) as batch:
                points = {part: point(turn, part) for part in parts(batch)}
                self._request(kernel, list(points.values()))
                for part, here in points.items():
                    total = lds_tile.read(staged, *place(part), lane)
                    kernel.evaluator.provide(self.dot, here, total)
                    if partner := self.formulas.partner:
                        other = self._partners(partner.pairing, staged, *place(part), total)
                        kernel.evaluator.provide(partner.dot, here, other)
                    store_sum(kernel, self.formulas, here, mask_of(*part.mine, *row(turn, part)[1]))

    def _partners(self, pairing: Pairing, lds: Memory, m: Index, n: Index, own: Value) -> Value:
        if own.lanes > pairing.run and not self.lds_tile.along_m:
            return pairing.partners(own)
        return self.lds_tile.read(lds, m, pairing.partner(n), self.lane)

    def _request(self, kernel: Kernel, points: list[Point]) -> None:
        plain = [
            store.term for store in self.formulas.stores if store.domain == self.formulas.space
        ]
        for point in points:
            kernel.evaluator.prefetch(plain, point)


def store_sum(kernel: Kernel, formulas: Formulas, point: Point, mine: Mask) -> None:
    """Run the epilogue on the sums that have been provided at `point`."""
    for store in formulas.stores:
        # An epilogue that broadcasts the product writes each sum several times.
        copies = store.domain[len(formulas.space) :]
        with kernel.thread.repeat(math.prod(var.extent for var in copies)) as copy:
            kernel.evaluator.store(store, point.moved(spread_over(copies, copy)), mine)
