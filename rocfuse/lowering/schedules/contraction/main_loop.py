"""One wave's multiplies, in the order that keeps its matrix unit busy.

Fragments are multiplied a step after they are read, even where a barrier lies between. Copies are
spread over the steps, since fragments would wait behind a burst of them.
"""

import itertools
from collections.abc import Mapping

from rocfuse.elements.index import Index, Var
from rocfuse.elements.value import Value
from rocfuse.lowering.schedules.contraction.distribution import Segment
from rocfuse.lowering.schedules.contraction.instructions import multiply, settled
from rocfuse.lowering.schedules.contraction.layers import Layers
from rocfuse.lowering.schedules.contraction.operands import Operand
from rocfuse.lowering.schedules.contraction.pipeline import Pipeline, Slice


class MainLoop:
    def __init__(self, pipeline: Pipeline, a: Operand, b: Operand, layers: Layers) -> None:
        self.pipeline, self.layers, self.tiling = pipeline, layers, layers.one
        tiling, unit = self.tiling, self.tiling.unit
        wave = tiling.own_wave(pipeline.thread)
        rows = (tiling.corner(wave, i, 0)[0] for i in range(tiling.tiles_m))
        columns = (tiling.corner(wave, 0, j)[1] for j in range(tiling.tiles_n))
        self.fragments = [(a, row, unit.a, unit.a_slots) for row in rows]
        self.fragments += [(b, column, unit.b, unit.b_slots) for column in columns]
        self.straddles_barriers = pipeline.stages > 1 and unit.instruction != "fma"

    def run(self, corner: Mapping[Var, Index], segment: Segment) -> list[Value]:
        """The sums of this wave's layer."""
        carried = self.tiling.zeros(self.layers.dtype)
        if self.straddles_barriers:
            carried += [Value.constant(0, x.term.dtype, slots) for x, *_, slots in self.fragments]
        return self._multiplied(self.pipeline.run(corner, segment, carried, self._use))

    def _use(self, part: Slice, carried: list[Value]) -> list[Value]:
        steps = self.layers.depth // self.tiling.unit.k
        # With two stages the copies are waited for at the next barrier, so they start early.
        shares = steps if self.pipeline.stages > 2 else max(1, steps // 2)
        for step in range(steps):
            fresh = self._read(part.stage, step)
            if step < shares:
                part.copy_ahead(step, shares)
            carried = self._multiplied(carried) + fresh
        if self.straddles_barriers:
            return carried
        sums = self._multiplied(carried)
        return settled(self.pipeline.thread.backend, self.tiling.unit, sums)

    def _read(self, stage: Index, step: int) -> list[Value]:
        k = self.layers.own(self.pipeline.thread) * self.layers.depth + step * self.tiling.unit.k
        return [
            x.fragment(self.pipeline.lds[x], stage, row, k, layout, slots)
            for x, row, layout, slots in self.fragments
        ]

    def _multiplied(self, carried: list[Value]) -> list[Value]:
        """`carried` has the sums, and then any fragments that are read but not yet multiplied."""
        tiling, backend = self.tiling, self.pipeline.thread.backend
        sums, fragments = carried[: tiling.accumulators], carried[tiling.accumulators :]
        if not fragments:
            return sums
        pairs = itertools.product(fragments[: tiling.tiles_m], fragments[tiling.tiles_m :])
        return [multiply(backend, tiling.instruction, x, y, d) for (x, y), d in zip(pairs, sums)]
