"""From accumulators to results.

No matrix unit leaves a lane holding a vector that is contiguous in the result. So the sums change
hands through LDS, a part of the tile at a time, and the epilogue then runs in registers as an
elementwise kernel would, with wide loads and stores.
"""

import math
from collections.abc import Mapping, Sequence

from rocfuse.elements.index import ZERO, Index, Var, mask_of
from rocfuse.elements.terms import Dot
from rocfuse.elements.value import Value
from rocfuse.lowering.analysis import access
from rocfuse.lowering.analysis.formulas import Formulas
from rocfuse.lowering.emit.evaluator import Point
from rocfuse.lowering.emit.kernel import Kernel
from rocfuse.lowering.emit.lanes import lane_variable
from rocfuse.lowering.emit.memory import Lds
from rocfuse.lowering.emit.schedule import Share, spread_over
from rocfuse.lowering.tile.epilogue_tile import EpilogueTile
from rocfuse.lowering.tile.tiling import Tiling
from rocfuse.targets.architectures import Architecture

_FREE_LDS_BYTES = 18 * 1024
"""The tile in LDS may be this large even if the main loop needs less."""
_LOADS_IN_FLIGHT = 8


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
        along_m = access.least_step(offset, self.m) < access.least_step(offset, self.n)
        counts = (count for count in range(1, tiling.tiles_m + 1) if tiling.tiles_m % count == 0)
        least, *larger = (
            EpilogueTile(tiling, dot.dtype, bands, along_m, architecture) for bands in counts
        )
        self.lds_tile = [least, *(x for x in larger if x.bytes <= max(lds_bytes, _FREE_LDS_BYTES))][
            -1
        ]

        along, stored = self.m if along_m else self.n, (store.term for store in formulas.stores)
        widest = access.widest_vector(formulas.loads, along, *stored)
        per_thread = access.power_of_two_below(self.lds_tile.size // tiling.threads)
        most = math.gcd(widest, per_thread, self.lds_tile.line_length)
        aligned = architecture.needs_alignment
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
        per_lds_tile = lds_tile.bands * self.tiling.tiles_n

        def parts(batch: Index) -> list[Share]:
            numbers = (thread.id + (batch * together + n) * thread.threads for n in range(together))
            return [Share(number % vectors, mask_of(vectors - 1 - number)) for number in numbers]

        def place(part: Share) -> tuple[Index, Index]:
            return lds_tile.place_of(part.number * lane.extent + lane.index)

        def point(turn: Index, part: Share) -> Point:
            m, n = place(part)
            moved = {self.m: corner[self.m] + turn * lds_tile.rows + m, self.n: corner[self.n] + n}
            return Point({**corner, **moved}, lane)

        with thread.repeat(self.tiling.tiles_m // lds_tile.bands) as turn:
            if turns == together:
                self._request(kernel, [point(turn, part) for part in parts(ZERO)])
            thread.barrier()
            for number in range(turn.high + 1):
                with thread.when(mask_of(turn - number, number - turn)):
                    lds_tile.write(
                        staged, sums[number * per_lds_tile : (number + 1) * per_lds_tile], lane
                    )
            thread.barrier()
            with thread.repeat(turns // together) as batch:
                points = {part: point(turn, part) for part in parts(batch)}
                self._request(kernel, list(points.values()))
                for part, here in points.items():
                    kernel.evaluator.provide(
                        self.dot, here, lds_tile.read(staged, *place(part), lane)
                    )
                    self._store(kernel, here, part)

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
