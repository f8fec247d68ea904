"""A product that has no operand to share through a tile: each of its elements is a row's sum."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from rocfuse.dialects.perf_config import ReductionConfig
from rocfuse.elements.index import ZERO, Index, constant, mask_of
from rocfuse.elements.monoids import SUM
from rocfuse.elements.terms import Dot, Fold, Load, Term, apply, converted, terms_under
from rocfuse.elements.value import Value, select
from rocfuse.lowering.analysis import access
from rocfuse.lowering.analysis.formulas import Formulas, Store, product_formulas
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.analysis.prologue import prologue_of
from rocfuse.lowering.emit.evaluator import Point, plain_loads
from rocfuse.lowering.emit.kernel import Kernel, require_lds
from rocfuse.lowering.emit.memory import Lds, LoadPolicy, Memory
from rocfuse.lowering.emit.prefetching import Loads, prefetching_loop
from rocfuse.lowering.emit.schedule import spread_over
from rocfuse.lowering.families.reduction.defaults import matrix_vector_config, reduction_config
from rocfuse.lowering.families.reduction.schedule import MOST_RESIDENT_ELEMENTS, Reduction
from rocfuse.support.traversal import bottom_up
from rocfuse.targets.architectures import MOST_THREADS, Architecture
from rocfuse.targets.products import typical_gpu
from rocfuse.types.extents.symbolic import symbols_in, typical

_THREADS_IN_A_UNIT = 512
"""This many fit whatever their registers, so no workgroup has to wait for another to end."""
_LONGEST_VECTOR = 16
_FEW_COPIES = 2
_MOST_EARLY_LOADS = 12


class MatrixVector(Reduction):
    """A prologue runs first in each workgroup, and leaves the product's row in LDS.

    So that this pays, a workgroup then takes tile after tile, and asks for their weights early.
    """

    most_resident = 2 * MOST_RESIDENT_ELEMENTS

    def __init__(self, graph: KernelGraph, config: ReductionConfig, target: Architecture) -> None:
        self.prologue: Reduction | None = None
        first = prologue_of(graph)
        if first and first.product:
            own = matrix_vector_config(first.product, target)
            threads = min(
                access.power_of_two_above(first.product.n * own.lanes), _THREADS_IN_A_UNIT
            )
            config = replace(config, waves=max(config.waves, threads // target.wave_size))
            self.prologue = MatrixVector(first, replace(own, waves=config.waves), target)
        elif first:
            own = reduction_config(next(iter(first.reductions.values())), target)
            # The order of its sums depends only on how many elements make a chunk.
            chunk = own.lanes * own.vector
            waves = max(config.waves, chunk // (_LONGEST_VECTOR * target.wave_size))
            lanes, config = min(own.lanes, waves * target.wave_size), replace(config, waves=waves)
            self.prologue = Reduction(first, ReductionConfig(lanes, chunk // lanes, waves), target)
        if first:
            [self.row] = first.result_types
        super().__init__(graph, config, target)
        everything = (*self.space, self.dot.var)
        self.loads = LoadPolicy(nontemporal=access.read_once(graph, self.sums, everything, target))
        self.units = typical_gpu(target.name).compute_units
        if self.prologue:
            self.row_start = max(self.lds_bytes, self.prologue.lds_bytes)
            self.lds_bytes = self.row_start + self.row.bytes
            require_lds(self.lds_bytes, target)

    def _trace(self, graph: KernelGraph) -> tuple[Formulas, dict[Term, Fold]]:
        formulas, self.sums = product_formulas(graph, longest_run=1)
        self.dot = dot = self.sums
        """The sums as they are computed, which is from LDS after a prologue."""
        if self.prologue:
            k, inside = dot.var.index, mask_of(self.row.size - 1 - dot.var.index)
            staged = Load(dot.a.dtype, len(graph.arguments), k, inside)
            self.dot = dot = Dot(dot.dtype, dot.var, staged, dot.b)
        a, b = converted(dot.a, dot.dtype), converted(dot.b, dot.dtype)
        products = apply(dot.dtype, lambda _, x, y: x * y, a, b)
        return formulas, {self.sums: Fold(dot.dtype, SUM, dot.var, products)}

    def _rows_side_by_side(self, architecture: Architecture) -> int | None:
        return None if self.formulas.partner else super()._rows_side_by_side(architecture)

    def _rows_in_turn(self) -> int:
        return 2 if self.formulas.partner else 1

    def emit(self, kernel: Kernel) -> None:
        if self.prologue is None:
            super().emit(kernel)
            return
        thread, evaluator, first = kernel.thread, kernel.evaluator, self.prologue
        lds = kernel.allocate_lds(self.lds_bytes)
        row = lds.view(self.row_start, self.row.dtype, self.row.size)
        writing = replace(kernel, evaluator=replace(evaluator, results=[row]))
        arguments: list[Memory] = [*evaluator.arguments, row]
        reading = replace(kernel, evaluator=replace(evaluator, arguments=arguments))
        turns = access.ceil_div(self.tiles * self.threads, self.units * _THREADS_IN_A_UNIT)
        # Masked loads would be waited for too early, so the turns should divide the tiles.
        turns = next((n for n in range(turns, turns * 5 // 4 + 1) if self.tiles % n == 0), turns)
        workgroups = access.ceil_div(self.tiles, turns)

        def rows_in(turn: Index) -> Point:
            return self.rows_of(thread, turn * workgroups + own)

        def weights(turn: Index) -> Loads:
            points = self._first_points(rows_in(turn))
            return list(itertools.product(plain_loads([self.dot.b]), points))

        def step(turn: Index, none: list[Value]) -> list[Value]:
            self.emit_rows(reading, lds, rows_in(turn))
            if self.waves_in_team > 1 and turn != constant(turns - 1):
                thread.barrier()
            return none

        with thread.tiles(workgroups) as own:
            whole_row = [first.rows_of(thread, constant(tile)) for tile in range(first.tiles)]
            first.load_early(writing, whole_row[0])
            if isinstance(first, MatrixVector):
                first.request(writing, whole_row)
            for load, point in weights(ZERO):
                evaluator.value(load, point)
            thread.backend.keep_order()
            for rows in whole_row:
                first.emit_rows(writing, lds, rows)
                if first.waves_in_team > 1 or rows is whole_row[-1]:
                    thread.barrier()
            for point in self._first_points(rows_in(ZERO)):
                reading.evaluator.prefetch([self.dot.a], point)
            prefetching_loop(evaluator, turns, weights, [], step)

    def request(self, kernel: Kernel, tiles: Sequence[Point]) -> None:
        """A prologue is all latency, so ask at once for as much of it as registers can hold."""
        points = [point for rows in tiles for point in self._first_points(rows)]
        for point in points[:_MOST_EARLY_LOADS]:
            kernel.evaluator.prefetch([self.folds[self.sums].body], point)

    def _first_points(self, rows: Point) -> list[Point]:
        """Where the weights are that a thread asks for ahead of any loop."""
        length = self.dot.var.extent
        chunks = range(self._chunks(length) if self._is_resident(length) else 0)
        return [x for chunk in chunks for x in self._chunk(rows, [self.dot.var], constant(chunk))]

    def emit_rows(self, kernel: Kernel, lds: Lds | None, rows: Point) -> None:
        """Each of a team's first threads finishes one of its rows."""
        if self.is_across:
            super().emit_rows(kernel, lds, rows)
            return
        thread, evaluator, fold = kernel.thread, kernel.evaluator, self.folds[self.sums]
        places = [n + self.member % self.width for n in range(0, self.width, self.lanes)]
        points = [_at(rows, place) for place in places]
        own = [(x, at) for x in self.formulas.stores for p in points for at in _copies(x, p)]
        # With few waves all is latency, so the epilogue's loads should not wait for the sums.
        if self.prologue or typical(self.tiles) * self.threads <= MOST_THREADS * self.units:
            for point in self._first_points(rows):
                evaluator.prefetch([fold.body], point)
            for store, point in own:
                for load in _ready_loads(store.term):
                    evaluator.value(load, point)
        totals = self._team_total(kernel, fold, self._own_total(kernel, fold, rows), lds, 0)
        with thread.when(mask_of(self.width - 1 - self.member)):
            for place, point in zip(places, points):
                self._provide(kernel, totals, place, point)
            for store, point in own:
                evaluator.store(store, point)
        for store in (x for x in self.formulas.stores if not _copies(x, rows)):
            for number in range(self.width):
                self._provide(kernel, totals, constant(number), rows.at_lane(number))
            self._finish(kernel, store, rows)

    def _provide(self, kernel: Kernel, totals: Value, place: Index, point: Point) -> None:
        def picked(sums: Value) -> Value:
            value, *others = sums.elements()
            for number, other in enumerate(others, start=1):
                value = select(kernel.thread.holds(mask_of(place - number)), other, value)
            return value

        kernel.evaluator.provide(self.sums, point, picked(totals))
        if partner := self.formulas.partner:
            kernel.evaluator.provide(partner.dot, point, picked(partner.pairing.partners(totals)))


def _at(rows: Point, place: Index) -> Point:
    return Point({var: x.substitute({rows.lane: place}) for var, x in rows.values.items()})


def _copies(store: Store, point: Point) -> list[Point]:
    """Where a sum is written, or nothing if that is so often that the team should share it."""
    copies = store.domain[len(point.values) :]
    count = math.prod(var.extent for var in copies)
    few = range(0 if symbols_in(count) or count > _FEW_COPIES else count)
    return [point.moved(spread_over(copies, constant(number))) for number in few]


def _ready_loads(term: Term) -> list[Term]:
    """The loads that wait for no sum, though perhaps for an index."""
    found = bottom_up([term], lambda x: () if isinstance(x, Fold | Dot) else x.operands)
    loads = (x for x in found if isinstance(x, Load))
    return [x for x in loads if not any(isinstance(y, Fold | Dot) for y in terms_under([x]))]
