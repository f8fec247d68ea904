"""From accumulators to results.

No matrix unit leaves a lane holding a vector that is contiguous in the result. So the sums change
hands through LDS, a slab of the tile at a time, and the epilogue then runs in registers as an
elementwise kernel would, with wide loads and stores.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

from rocfuse.elements.index import Index, Var, exclusive_or, mask_of
from rocfuse.elements.terms import Dot
from rocfuse.elements.value import Value
from rocfuse.lowering import access
from rocfuse.lowering.emit.evaluator import Point
from rocfuse.lowering.emit.kernel import Kernel
from rocfuse.lowering.emit.lanes import at_lane, lane_variable
from rocfuse.lowering.emit.memory import Memory
from rocfuse.lowering.formulas import Formulas
from rocfuse.lowering.schedules.common import Share, spread_over
from rocfuse.lowering.schedules.contraction.operands import contiguous_runs
from rocfuse.lowering.schedules.contraction.tiling import Tiling
from rocfuse.targets.architectures import VECTOR_BYTES, Architecture

_FREE_LDS_BYTES = 18 * 1024
"""A slab may be this large even if the main loop needs less."""
_LOADS_IN_FLIGHT = 8
_CHUNKS_IN_BANKS = 8


class Epilogue:
    def __init__(
        self,
        formulas: Formulas,
        dot: Dot,
        tiling: Tiling,
        architecture: Architecture,
        lds_bytes: int,
    ) -> None:
        self.formulas, self.dot, self.tiling = formulas, dot, tiling
        _, self.m, self.n = formulas.space
        offset = formulas.stores[0].offset
        self.along_m = access.least_step(offset, self.m) < access.least_step(offset, self.n)
        self.chunk = VECTOR_BYTES // dot.dtype.bytes
        band = tiling.waves_m * tiling.unit.m
        budget = max(lds_bytes, _FREE_LDS_BYTES)
        counts = [count for count in range(1, tiling.tiles_m + 1) if tiling.tiles_m % count == 0]
        self.bands = max((n for n in counts if self._bytes(n * band) <= budget), default=1)
        """How many of each wave's rows of tiles one slab holds."""
        self.rows = self.bands * band
        self.lds_bytes = self._bytes(self.rows)
        along = self.m if self.along_m else self.n
        most = access.widest_vector(
            formulas.loads, along, *(store.term for store in formulas.stores)
        )
        per_thread = access.power_of_two_below(self.rows * tiling.config.n // tiling.threads)
        most = math.gcd(most, per_thread, self._lines(self.rows)[1])
        aligned = access.needs_alignment(architecture)
        self.lane = lane_variable(access.vector_width(offset, along, most, aligned=aligned))

    @property
    def _streams(self) -> int:
        """The loads that one vector of results needs, with its sums as one."""
        space = set(self.formulas.space)
        return 1 + sum(space.issuperset(load.variables) for load in self.formulas.loads)

    def _lines(self, rows: int) -> tuple[int, int]:
        """How many lines a slab has in LDS, and how long they are."""
        return (self.tiling.config.n, rows) if self.along_m else (rows, self.tiling.config.n)

    def _bytes(self, rows: int) -> int:
        return rows * self.tiling.config.n * self.dot.dtype.bytes

    def _cell(self, m: Index, n: Index) -> Index:
        """Swizzled, so that neither the lanes that write nor those that read share banks."""
        line, place = (n, m) if self.along_m else (m, n)
        length, size = self._lines(self.rows)[1], self.chunk
        choices = math.gcd(length // size, _CHUNKS_IN_BANKS)
        if length % size or choices == 1:
            return line * length + place
        line_step, chunks = self._footprint()
        key = line // line_step * chunks
        if self.lane.extent > size:
            key = exclusive_or(key, (line * length + place) // (size * _CHUNKS_IN_BANKS), 2)
        return line * length + exclusive_or(place // size, key, choices) * size + place % size

    def _footprint(self) -> tuple[int, int]:
        """Of one write of accumulators: how far apart its lines are, and its chunks in each."""
        order = -1 if self.along_m else 1
        places = (self.tiling.unit.d(lane, 0)[::order] for lane in range(self.tiling.threads))
        (line, place), (next_line, _) = next((a, b) for a, b in pairwise(places) if a[0] != b[0])
        return next_line - line, place // self.chunk + 1

    def emit(
        self, kernel: Kernel, slab: Memory, corner: Mapping[Var, Index], sums: Sequence[Value]
    ) -> None:
        thread, tiling = kernel.thread, self.tiling
        vectors = self.rows * tiling.config.n // self.lane.extent
        turns = access.ceil_div(vectors, thread.threads)
        together = math.gcd(
            turns, access.power_of_two_below(_LOADS_IN_FLIGHT // max(self._streams, 2))
        )
        per_slab = self.bands * tiling.tiles_n

        def visits(first_row: Index, batch: Index) -> list[tuple[Point, Index, Share]]:
            numbers = (thread.id + (batch * together + n) * thread.threads for n in range(together))
            parts = [Share(number % vectors, mask_of(vectors - 1 - number)) for number in numbers]
            return [(*self._visit(corner, first_row, part), part) for part in parts]

        with thread.repeat(tiling.tiles_m // self.bands) as turn:
            if turns == together:
                self._request(kernel, [point for point, _, _ in visits(turn * self.rows, Index())])
            thread.barrier()
            for number in range(turn.high + 1):
                with thread.when(mask_of(turn - number, number - turn)):
                    self._hand_over(kernel, slab, sums[number * per_slab : (number + 1) * per_slab])
            thread.barrier()
            with thread.repeat(turns // together) as batch:
                now = visits(turn * self.rows, batch)
                self._request(kernel, [point for point, _, _ in now])
                for point, cell, part in now:
                    kernel.evaluator.provide(self.dot, point, self._read(slab, cell))
                    self._store(kernel, point, part)

    def _visit(
        self, corner: Mapping[Var, Index], first_row: Index, part: Share
    ) -> tuple[Point, Index]:
        element, length = (
            part.number * self.lane.extent + self.lane.index,
            self._lines(self.rows)[1],
        )
        line, place = element // length, element % length
        m, n = (place, line) if self.along_m else (line, place)
        values = {**corner, self.m: corner[self.m] + first_row + m, self.n: corner[self.n] + n}
        return Point(values, self.lane), self._cell(m, n)

    def _read(self, slab: Memory, cell: Index) -> Value:
        width = min(self.lane.extent, self.chunk)
        starts = (at_lane(cell, self.lane, n) for n in range(0, self.lane.extent, width))
        return Value.join([slab.load_vector(start, width) for start in starts])

    def _hand_over(self, kernel: Kernel, slab: Memory, sums: Sequence[Value]) -> None:
        thread, tiling, unit = kernel.thread, self.tiling, self.tiling.unit
        wave, lane = (
            thread.id // thread.architecture.wave_size,
            thread.id % thread.architecture.wave_size,
        )
        with thread.below(wave, tiling.waves_m * tiling.waves_n) as busy:
            for number, total in enumerate(sums):
                m, n = tiling.corner(busy, *divmod(number, tiling.tiles_n))
                places = (unit.d(lane, slot) for slot in range(unit.d_slots))
                cells = [self._cell(m + i, n + j) for i, j in places]
                for first, count in contiguous_runs(cells):
                    slab.store_vector(total.slice(first, count), cells[first])

    def _request(self, kernel: Kernel, points: list[Point]) -> None:
        plain = [
            store.term for store in self.formulas.stores if store.domain == self.formulas.space
        ]
        for point in points:
            kernel.evaluator.prefetch(plain, point)

    def _store(self, kernel: Kernel, point: Point, part: Share) -> None:
        for store in self.formulas.stores:
            # An epilogue that broadcasts the product writes each sum several times.
            copies = store.domain[len(self.formulas.space) :]
            with kernel.thread.repeat(math.prod(var.extent for var in copies)) as copy:
                kernel.evaluator.store(store, point.moved(spread_over(copies, copy)), part.mine)
