"""A row times packed weights, as a reduction that takes a run of weights at a time.

A team of threads takes several rows of weights at once, which share each load of activations. A
run is summed before it is scaled, so a weight costs only its unpacking and its multiply.
"""

from rocfuse.dialects.perf_config import PackedVectorConfig, ReductionConfig
from rocfuse.elements.convert import convert
from rocfuse.elements.index import Index, constant, mask_of
from rocfuse.elements.packed import Dequantized
from rocfuse.elements.spaces import Packing
from rocfuse.elements.terms import Fold
from rocfuse.elements.value import Value, fma, select
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.evaluator import Point, plain_loads
from rocfuse.lowering.emit.kernel import Kernel
from rocfuse.lowering.emit.lanes import lane_variable
from rocfuse.lowering.emit.memory import LoadPolicy
from rocfuse.lowering.emit.prefetching import Loads, prefetching_loop
from rocfuse.lowering.emit.unpacking import shuffled_places
from rocfuse.lowering.families.few_rows.direct import whole_run
from rocfuse.lowering.families.reduction.matrix_vector import MatrixVector
from rocfuse.lowering.tile.instructions import multiply
from rocfuse.lowering.tile.tiling import units_for
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture
from rocfuse.types.datatypes import DType

_QUAD = 4
ROWS_TO_PREFETCH = 4
"""A loop of one stage loads a turn ahead, if this many rows share the cost of moving registers."""


class PackedVector(MatrixVector):
    def __init__(
        self, graph: KernelGraph, config: PackedVectorConfig, packing: Packing, target: Architecture
    ) -> None:
        self.config, self.bits = config, packing.bits
        super().__init__(graph, ReductionConfig(config.lanes, waves=config.waves), target)
        if config.rows.bit_count() != 1 or self.space[-1].extent % config.rows:
            raise Error("rows must be a power of two that divides N")
        assert isinstance(self.dot.b, Dequantized)
        self.weight, self.unscaled = self.dot.b, self.dot.b.unscaled
        self.loads = LoadPolicy("always", self.loads.nontemporal)
        unit = units_for(self.dot.a.dtype, target)[0]
        takes_unit = unit.instruction == "mma.sync" and self.lanes >= _QUAD
        self.unit = unit if takes_unit else None
        """The matrix unit, on a target that has no `dot2`."""

    def _rows_side_by_side(self, architecture: Architecture) -> int | None:
        return None

    def _rows_in_turn(self) -> int:
        return max(self.config.rows, super()._rows_in_turn())

    def _runs(self, rows: Point, chunk: Index) -> list[Point]:
        """This thread's run of a chunk, in each of the rows."""
        lane = lane_variable(self.weight.run)
        k = (chunk * self.lanes + self.member) * lane.extent + lane.index
        places = (rows.at_lane(number).values for number in range(self.width))
        return [Point({**place, self.dot.var: k}, lane) for place in places]

    def _first_points(self, rows: Point) -> list[Point]:
        chunks = ceil_div(self.dot.var.extent, self.lanes * self.weight.run)
        count = min(chunks, self.config.stages) if chunks < 2 * self.config.stages else 0
        return [point for chunk in range(count) for point in self._runs(rows, constant(chunk))]

    def _own_total(self, kernel: Kernel, fold: Fold, rows: Point) -> Value:
        batch, chunks = self.config.stages, ceil_div(fold.var.extent, self.lanes * self.weight.run)

        def add(first: Index, count: int, totals: list[Value]) -> list[Value]:
            taken = [self._runs(rows, first + n) for n in range(count)]
            for chunk in taken:
                for point in chunk:
                    kernel.evaluator.prefetch([self.weight, self.dot.a], point)
            kernel.thread.backend.keep_order()
            for chunk in taken:
                if self.unit:
                    totals = list(map(Value.__add__, totals, self._diagonals(kernel, chunk)))
                else:
                    totals = [self._add_run(kernel, *pair) for pair in zip(chunk, totals)]
            return totals

        def loads(turn: Index) -> Loads:
            wanted = [x for x in plain_loads([self.weight, self.dot.a]) if fold.var in x.variables]
            return [(x, point) for point in self._runs(rows, turn) for x in wanted]

        def step(turn: Index, totals: list[Value]) -> list[Value]:
            return add(turn * batch, batch, totals)

        totals = [Value.constant(0, fold.dtype)] * self.width
        if batch == 1 and self.width >= ROWS_TO_PREFETCH:
            totals = prefetching_loop(kernel.evaluator, chunks, loads, totals, step)
        else:
            totals = kernel.thread.loop(chunks // batch, totals, step, may_unroll=False)
        return Value.join(add(constant(chunks - chunks % batch), chunks % batch, totals))

    def _diagonals(self, kernel: Kernel, runs: list[Point]) -> list[Value]:
        """Sum the runs of two rows at a time, with the matrix unit in the place of `dot2`.

        A quad of lanes holds two rows of the left matrix and a column of the right. Where those
        meet is the quad's own sum, which one of its lanes gets. The others give 0.
        """
        thread, unit, totals = kernel.thread, self.unit, []
        assert unit is not None
        a, *rows = (
            whole_run(kernel.evaluator, term, point, self.dot.var, self.bits)
            for term, point in [(self.dot.a, runs[0]), *((self.weight, x) for x in runs)]
        )
        quad, starts = thread.lane // _QUAD, range(0, a.lanes, 2)
        is_odd = thread.holds(mask_of(quad % 2 - 1))
        is_met = thread.number(thread.lane % _QUAD).equals(thread.number(quad // 2))
        right = Value.join([a.slice(n, 4) for n in starts[::2] for _ in range(2)])
        for pair in zip(rows[::2], rows[1::2] or rows):
            left = Value.join([row.slice(n, 2) for n in starts for row in pair])
            zero = Value.constant(0, DType.F32, unit.d_slots)
            sums = multiply(thread.backend, unit, left, right, zero).elements()
            totals += [select(is_met, select(is_odd, sums[n + 1], sums[n]), 0) for n in (0, 2)]
        return totals

    def _add_run(self, kernel: Kernel, point: Point, total: Value) -> Value:
        evaluator, scale = kernel.evaluator, self.weight.scale
        assert scale is not None
        own = self._run_total(kernel, point)
        # Where the run is wanted, every lane has the same scale.
        factor = evaluator.value(scale, point).slice(0, 1)
        added, inside = fma(own, convert(factor, total.dtype), total), point.guard([self.dot.var])
        return select(evaluator.where(inside, point.lane), added, total) if inside else added

    def _run_total(self, kernel: Kernel, point: Point) -> Value:
        evaluator, backend, bits = kernel.evaluator, kernel.thread.backend, self.bits
        total, b = Value.constant(0, DType.F32), evaluator.shuffled(self.unscaled, point, bits)
        if backend.target.has_dot2 and self.dot.a.dtype is b.dtype is DType.F16:
            a = evaluator.shuffled(self.dot.a, point, bits)
            for n in range(0, a.lanes, 2):
                total = backend.dot2(a.slice(n, 2), b.slice(n, 2), total)
            return total
        a = evaluator.value(self.dot.a, point).spread(b.lanes)
        for place, weight in zip(shuffled_places(b.lanes, bits), b.elements()):
            total = fma(convert(a.slice(place, 1), DType.F32), convert(weight, DType.F32), total)
        # LLVM would pair up the rows' FMAs, which could then not widen their own operands.
        return backend.opaque(total)
