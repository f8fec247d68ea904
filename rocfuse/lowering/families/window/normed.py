"""A workgroup computes all the channels of a few pixels, and then reduces each pixel's as a row.

The sums wait in LDS. Each half keeps the order of sums that it has as a kernel of its own.
"""

import math
from collections.abc import Iterator, Sequence

from rocfuse.dialects.perf_config import NormedWindowConfig, ReductionConfig, WindowConfig
from rocfuse.elements.index import ZERO, Index, Var, constant, total
from rocfuse.elements.position import flatten, unflatten
from rocfuse.elements.terms import Dot
from rocfuse.lowering.analysis.access import ceil_div, power_of_two_above
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.evaluator import Point, plain_loads
from rocfuse.lowering.emit.kernel import Kernel, require_lds
from rocfuse.lowering.emit.memory import Lds, Memory
from rocfuse.lowering.emit.thread import Thread
from rocfuse.lowering.families.reduction.schedule import MOST_RESIDENT_ELEMENTS, Reduction
from rocfuse.lowering.families.window.schedule import Window
from rocfuse.lowering.families.window.stencil import CHANNEL, Stencil
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture


class NormedWindow(Window):
    def __init__(
        self,
        graph: KernelGraph,
        stencil: Stencil,
        config: NormedWindowConfig,
        norm: ReductionConfig,
        target: Architecture,
    ) -> None:
        block = WindowConfig(
            config.vector, config.rows, config.columns, 1, config.unroll, config.waves
        )
        super().__init__(stencil, block, target)
        self.channels, vectors = stencil.window.op.result.shape[CHANNEL], self.counts[CHANNEL]
        if self.threads < vectors or self.threads % norm.lanes:
            raise Error(f"its threads must be at least {vectors}, and a multiple of {norm.lanes}")
        self.together = self.threads // vectors
        """The blocks that a workgroup takes."""
        self.slots = self.together * len(self.shifts)
        """Its pixels, each of which has a row in LDS."""
        self.teams = self.threads // norm.lanes
        self.norm = _Norm(graph, norm, self.threads, ceil_div(self.slots, self.teams), target)
        self.formulas = self.norm.formulas
        self.lds_bytes = self.norm.lds_bytes + self.slots * self.channels * stencil.core.dtype.bytes
        require_lds(self.lds_bytes, target)

    def emit(self, kernel: Kernel) -> None:
        thread, norm, vectors = kernel.thread, self.norm, self.counts[CHANNEL]
        kernel.holds_loads = True
        lds, blocks = kernel.allocate_lds(self.lds_bytes), math.prod(self._block_counts)
        staged = lds.view(norm.lds_bytes, self.stencil.core.dtype, self.slots * self.channels)
        with thread.tiles(ceil_div(blocks, self.together)) as tile:
            norm.load_weights(kernel)
            with thread.below(thread.id, self.together * vectors) as own:
                # Past the last block, threads repeat it, so that all of LDS holds numbers.
                block = (tile * self.together + own // vectors).at_most(blocks - 1)
                image, *pixel = unflatten(thread.renamed(block, blocks), self._block_counts)
                corner = self._corner(thread, (image, own % vectors, *pixel))
                for n, sums in enumerate(self._sums(kernel.evaluator, corner)):
                    slot = own // vectors * len(self.shifts) + n
                    staged.store_vector(sums, slot * self.channels + corner[CHANNEL])
            thread.barrier()
            turns = ceil_div(self.slots, self.teams * norm.width)
            with thread.repeat(turns) as turn:
                slots = [
                    (turn * norm.width + n) * self.teams + norm.team for n in range(norm.width)
                ]
                norm.own_rows = [self._row_in(thread, tile, slot) for slot in slots]
                norm.reduce(kernel, lds, staged, [x.at_most(self.slots - 1) for x in slots])
                if norm.lds_bytes and turns > 1:
                    thread.barrier()

    @property
    def _block_counts(self) -> list[int]:
        return [n for axis, n in enumerate(self.counts) if axis != CHANNEL]

    def _row_in(self, thread: Thread, tile: Index, slot: Index) -> Index:
        """The row that a slot holds. If it holds none, this is the number of rows."""
        images, _, *pixels = self.stencil.window.op.result.shape
        block, sides = tile * self.together + slot // len(self.shifts), self.block[2:]
        image, *corner = unflatten(block, self._block_counts)
        shifts = unflatten(slot % len(self.shifts), sides)
        pixel = [first * side + shift for first, side, shift in zip(corner, sides, shifts)]
        limits = (*zip(pixel, pixels), (slot, self.slots), (block, math.prod(self._block_counts)))
        beyond = total((x - limit + 1).at_least(0) for x, limit in limits).at_most(1)
        row = flatten((image, *pixel), (images, *pixels)) + beyond * self.norm.rows
        return thread.renamed(row.at_most(self.norm.rows), self.norm.rows + 1)


class _Norm(Reduction):
    """Each team reduces several rows at once, so that their exchanges overlap."""

    own_rows: Sequence[Index]

    def __init__(
        self,
        graph: KernelGraph,
        own: ReductionConfig,
        threads: int,
        rows: int,
        target: Architecture,
    ) -> None:
        length = next(iter(graph.reductions.values())).length
        fitting = MOST_RESIDENT_ELEMENTS // (ceil_div(length, own.lanes * own.vector) * own.vector)
        self._at_once = 1 if own.lanes > target.wave_size else max(min(rows, fitting), 1)
        waves = power_of_two_above(threads // target.wave_size)
        super().__init__(graph, ReductionConfig(own.lanes, own.vector, waves), target)
        [self.dot] = (term for term in self.formulas.terms if isinstance(term, Dot))
        self.row, self.column = self.formulas.stores[0].domain

    def _rows_side_by_side(self, architecture: Architecture) -> None:
        return None

    def _is_resident(self, length: int) -> bool:
        return True

    def _rows_in_turn(self) -> int:
        return self._at_once

    def _chunk(self, rows: Point, columns: Sequence[Var], chunk: Index) -> list[Point]:
        points = super()._chunk(rows, columns, chunk)
        return [point.moved({self.row: row}) for point, row in zip(points, self.own_rows)]

    def _points(self) -> Iterator[list[Point]]:
        chunks = map(constant, range(self._chunks(self.column.extent)))
        return (self._chunk(Point({}), [self.column], chunk) for chunk in chunks)

    def load_weights(self, kernel: Kernel) -> None:
        """Take a place in a team, and start the loads that all rows share."""
        self.rows_of(kernel.thread, ZERO)
        self.own_rows = [ZERO]
        loads = plain_loads((store.term for store in self.formulas.stores), self.folds)
        for [point] in self._points():
            kernel.evaluator.prefetch((x for x in loads if self.row not in x.variables), point)

    def reduce(self, kernel: Kernel, lds: Lds, staged: Memory, slots: Sequence[Index]) -> None:
        evaluator, length, rows = kernel.evaluator, self.column.extent, Point({})
        for points in self._points():
            for point, slot in zip(points, slots):
                cell = slot * length + point.values[self.column] % length
                evaluator.provide(self.dot, point, staged.load(cell, point.lane))
        for number, (term, fold) in enumerate(self.folds.items()):
            totals = self._own_total(kernel, fold, rows)
            totals = self._team_total(kernel, fold, totals, lds, number % 2)
            for row, value in zip(self.own_rows, totals.elements()):
                evaluator.provide(term, Point({self.row: row}), value)
        for store in self.formulas.stores:
            self._finish(kernel, store, rows)
