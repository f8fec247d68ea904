"""A few rows times packed weights, on the matrix unit and with no operand in LDS.

No two waves share a weight, so each lane loads whole runs and unpacks them straight into its
fragments. That deals out K in another order than the unit's, which is right as long as both
operands follow it. The waves share a tile along K.
"""

import itertools
from collections.abc import Mapping
from dataclasses import replace

from rocfuse.dialects.perf_config import DirectConfig, GemmConfig
from rocfuse.elements.index import ZERO, Index, Var, constant
from rocfuse.elements.spaces import Packing
from rocfuse.elements.terms import Term
from rocfuse.elements.value import Value, select
from rocfuse.lowering.analysis.access import ceil_div, read_once
from rocfuse.lowering.analysis.formulas import product_formulas
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.evaluator import Evaluator, Point
from rocfuse.lowering.emit.kernel import Kernel, require_lds
from rocfuse.lowering.emit.lanes import lane_variable
from rocfuse.lowering.emit.memory import LoadPolicy
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families.gemm.layers import Layers
from rocfuse.lowering.tile.epilogue import Epilogue
from rocfuse.lowering.tile.instructions import multiply
from rocfuse.lowering.tile.lds_tile import Fragment
from rocfuse.lowering.tile.operands import is_zero_where_masked
from rocfuse.lowering.tile.tiling import units_for
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture
from rocfuse.targets.matrix_units import MatrixUnit
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import surely


def has_direct_path(dtype: DType, target: Architecture) -> bool:
    """It does not guard subnormals, as a unit that flushes them would need."""
    has_unit = dtype.is_narrow_float and units_for(dtype, target)[0].has_matrix_instruction
    return has_unit and not target.flushes_narrow_floats


def lanes_in_a_row(unit: MatrixUnit) -> int:
    """How many lanes share a row of a fragment, each with other values of K."""
    return unit.k // len({unit.b(0, slot)[1] for slot in range(unit.b_slots)})


def whole_run(evaluator: Evaluator, term: Term, point: Point, k: Var, bits: int) -> Value:
    """In the order in which weights are unpacked, and zero past the end of K."""
    run, inside = evaluator.shuffled(term, point, bits), point.guard([k])
    if inside and not is_zero_where_masked(term, k):
        return select(evaluator.where(inside, point.lane), run, 0)
    return run


class Direct(Schedule):
    def __init__(
        self, graph: KernelGraph, config: DirectConfig, packing: Packing, target: Architecture
    ) -> None:
        self.formulas, self.dot = product_formulas(graph)
        if not has_direct_path(dtype := self.dot.a.dtype, target):
            raise Error(f"{config.prefix} is not available for {dtype} on {target.name}")
        if config.waves.bit_count() != 1:
            raise Error("numWaves must be a power of two")
        depth = units_for(dtype, target)[0].k * config.waves
        tile = GemmConfig(config.m, config.n, depth, waves=config.waves, layers=config.waves)
        layers = Layers.of(tile, dtype, self.dot.dtype, target)
        # mma.sync takes eight rows at a time when swapped, so a few rows need half as many.
        unit = layers.one.unit
        unit = unit.swapped() if unit.instruction == "mma.sync" else unit
        one, whole = (replace(x, unit=unit, instruction=unit) for x in (layers.one, layers.whole))
        self.config, self.layers = config, replace(layers, one=one, whole=whole)
        self.threads, self.unit = self.layers.whole.threads, self.layers.one.unit
        self.bits, self.lane = packing.bits, lane_variable(packing.run)
        self.groups = lanes_in_a_row(unit)
        self.spacing = min({unit.b(n, 0)[1] for n in range(target.wave_size)} - {0}, default=1)
        """How far apart those lanes start along K, in the unit's own order."""
        is_streamed = surely(self.formulas.space[1].extent <= config.m)
        walked = (self.formulas.space[2], self.dot.var)
        once = read_once(graph, self.dot.b, walked, target) if is_streamed else frozenset()
        self.loads = LoadPolicy("always", once)
        room = self.layers.lds_bytes
        self.epilogue = Epilogue(self.formulas, self.dot, self.layers.whole, target, room)
        self.lds_bytes = max(room, self.epilogue.lds_tile.bytes)
        require_lds(self.lds_bytes, target)

    def emit(self, kernel: Kernel) -> None:
        thread, config, lds = kernel.thread, self.config, kernel.allocate_lds(self.lds_bytes)
        kernel.holds_loads = True
        batch, m, n = self.formulas.space
        down = ceil_div(m.extent, config.m)
        with thread.tiles(down * ceil_div(n.extent, config.n)) as tile:
            corner = {batch: ZERO, m: tile % down * config.m, n: tile // down * config.n}
            steps = ceil_div(self.dot.var.extent, self.groups * self.lane.extent * config.waves)
            turns, rest = divmod(steps, config.stages)

            def add(turn: Index, sums: list[Value], count: int = config.stages) -> list[Value]:
                first = turn * config.stages * config.waves + thread.wave * count
                return self._add(kernel, corner, [first + step for step in range(count)], sums)

            sums = thread.loop(turns, self.layers.one.zeros(self.dot.dtype), add, may_unroll=False)
            sums = add(constant(turns), sums, rest)
            self.epilogue.emit(kernel, lds, corner, self.layers.added(lds, sums))

    def _add(
        self, kernel: Kernel, corner: Mapping[Var, Index], steps: list[Index], sums: list[Value]
    ) -> list[Value]:
        """In a step, each lane takes one run of each of its rows."""
        thread, evaluator, unit, dot = kernel.thread, kernel.evaluator, self.unit, self.dot
        _, m, n = self.formulas.space
        left, right = Fragment(unit.a, unit.a_slots), Fragment(unit.b, unit.b_slots)

        def points(step: Index, row: Var, first: int, fragment: Fragment) -> list[Point]:
            """One for each slot. Rows past the end are never stored, and repeat the last."""
            group = unit.b(thread.lane, 0)[1] // self.spacing if self.groups > 1 else ZERO
            k = (step * self.groups + group) * self.lane.extent + self.lane.index
            slots = range(fragment.slots)
            places = (corner[row] + first + fragment.layout(thread.lane, x)[0] for x in slots)
            clamped = (ZERO if row.extent == 1 else x.at_most(row.extent - 1) for x in places)
            return [Point({**corner, row: x, dot.var: k}, self.lane) for x in clamped]

        rows, columns = range(0, self.config.m, unit.m), range(0, self.config.n, unit.n)
        weights = [[points(step, n, first, right) for first in columns] for step in steps]
        inputs = [[points(step, m, first, left) for first in rows] for step in steps]
        for term, wanted in ((dot.b, weights), (dot.a, inputs[:1])):
            for point in (point for step in wanted for tile in step for point in tile):
                evaluator.prefetch([term], point)
        thread.backend.keep_order()
        for own_inputs, own_weights in zip(inputs, weights):
            a = [self._fragments(evaluator, dot.a, x, left) for x in own_inputs]
            b = [self._fragments(evaluator, dot.b, x, right) for x in own_weights]
            sums = [
                multiply(thread.backend, unit, *pair, total)
                for pair, total in zip(itertools.product(a, b), sums)
            ]
        return sums

    def _fragments(
        self, evaluator: Evaluator, term: Term, points: list[Point], fragment: Fragment
    ) -> Value:
        """The operands of all of a step's instructions, one after another."""
        cells = [fragment.layout(0, slot) for slot in range(fragment.slots)]
        starts = {row: point for (row, _), point in zip(cells, points)}
        k = self.dot.var
        runs = {row: whole_run(evaluator, term, x, k, self.bits) for row, x in starts.items()}
        depths = sorted({k for _, k in cells})
        return Value.join(
            [
                runs[row].slice(first + depths.index(k), 2)
                for first in range(0, self.lane.extent, len(depths))
                for row, k in cells[::2]
            ]
        )
