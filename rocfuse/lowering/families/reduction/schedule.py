"""Kernels in which several threads reduce each row, and then finish it together.

Element `(chunk * lanes + l) * vector + v` of a row goes to accumulator `v` of thread `l`. The
accumulators are then combined pairwise, neighbours first. That order depends on the config alone,
so the bits do not change with the layout of memory, which only decides where the threads sit.
"""

import math
from collections.abc import Callable, Sequence

from rocfuse.dialects.perf_config import ReductionConfig
from rocfuse.elements.index import Index, Var, constant, mask_of
from rocfuse.elements.terms import Dot, Fold, Load, Term
from rocfuse.elements.value import Value, select
from rocfuse.lowering.analysis import access
from rocfuse.lowering.analysis.formulas import Formulas, Store, row_formulas
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.evaluator import Point
from rocfuse.lowering.emit.kernel import Kernel, require_lds
from rocfuse.lowering.emit.lanes import lane_variable
from rocfuse.lowering.emit.memory import Lds, Memory
from rocfuse.lowering.emit.schedule import Schedule, spread_over, thread_count
from rocfuse.lowering.emit.thread import Thread
from rocfuse.support.errors import Error
from rocfuse.support.traversal import bottom_up
from rocfuse.targets.architectures import VECTOR_BYTES, Architecture
from rocfuse.targets.products import typical_gpu
from rocfuse.types.extents.symbolic import Symbolic, bounds, content, possibly, typical

MOST_RESIDENT_ELEMENTS = 32
"""A thread keeps up to this much of its row in registers, and beyond that reads it again."""
_MOST_RESIDENT_ACROSS = 64
_MOST_RESIDENT_CHUNKS = 16
_CHUNKS_IN_FLIGHT = 4
_MOST_LOADS_IN_FLIGHT = 256
"""In elements for each thread. The order of a sum does not depend on it."""
_MOST_EARLY_ELEMENTS = 16
_MOST_PARTIALS_READ = 16
"""If a team's waves leave more in LDS, one thread combines each row's for the others."""
_SECTOR = 32
"""The fewest bytes that a cache fetches."""


def _pairwise(values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    while len(values) > 1:
        values = [combine(a, b) for a, b in zip(values[::2], values[1::2])]
    return values[0]


class Reduction(Schedule):
    most_resident = MOST_RESIDENT_ELEMENTS

    def __init__(
        self, graph: KernelGraph, config: ReductionConfig, architecture: Architecture
    ) -> None:
        self.formulas, self.folds = self._trace(graph)
        self.space = self.formulas.space
        self.rows = math.prod(var.extent for var in self.space)
        self.threads = thread_count(config.waves, architecture)
        self.lanes, self.vector = config.lanes, config.vector
        if any(n.bit_count() != 1 for n in (self.lanes, self.vector, self.threads)):
            raise Error("lanes, vector and numWaves must be powers of two")
        if self.lanes > self.threads:
            raise Error(f"{self.lanes} lanes do not fit in {self.threads} threads")
        self.teams = self.threads // self.lanes
        side_by_side = self._rows_side_by_side(architecture)
        self.width = side_by_side or self._rows_in_turn()
        """The rows that one team takes at once."""
        self.spacing = self.teams if side_by_side else 1
        """How far apart a team's threads are."""
        self.is_across = (side_by_side or 1) > 1
        """Whether a vector runs across the team's rows, and not along one."""
        self.lanes_in_wave = min(self.lanes, max(1, architecture.wave_size // self.spacing))
        self.waves_in_team = self.lanes // self.lanes_in_wave
        self.partials = self.teams * self.width * self.waves_in_team
        widest = max((fold.dtype.bytes for fold in self.folds.values()), default=4)
        self.partial_bytes = access.ceil_div(self.partials * widest, VECTOR_BYTES) * VECTOR_BYTES
        self.lds_bytes = self.partial_bytes * min(len(self.folds), 2) * (self.waves_in_team > 1)
        require_lds(self.lds_bytes, architecture)

    def _trace(self, graph: KernelGraph) -> tuple[Formulas, dict[Term, Fold]]:
        """Also give the terms that a row's threads compute together, each as a fold."""
        formulas, folds = row_formulas(graph)
        return formulas, {fold: fold for fold in folds}

    def _rows_in_turn(self) -> int:
        """If memory runs along the rows, how many a team takes."""
        return 1

    def _rows_side_by_side(self, architecture: Architecture) -> int | None:
        """If memory runs across the rows rather than along them, how many make one vector."""
        firsts = list(self.folds.values())[:1]
        reads = [(load, fold.var) for fold in firsts for load in access.loads_under([fold.body])]
        row = next((var for var in reversed(self.space) if possibly(var.extent > 1)), self.space[0])
        if not reads:
            return None
        load, column = max(reads, key=lambda read: access.footprint(read[0]))
        if access.runs_along(load.offset, column) or not access.runs_along(load.offset, row):
            return None
        most = min(VECTOR_BYTES // load.dtype.bytes, 8, max(1, 32 // self.vector))
        if not any(isinstance(term, Dot) for term in self.folds):
            most = min(most, self._width_to_fill(load.dtype.bytes, architecture))
        most = most if row.extent == self.rows else content(most, row.extent)
        aligned = architecture.needs_alignment
        return access.vector_width(load.offset, row, most, aligned=aligned)

    def _width_to_fill(self, element_bytes: int, architecture: Architecture) -> int:
        """Few rows are spread over more workgroups, each of which still reads whole sectors."""
        units = typical_gpu(architecture.name).compute_units
        filling = 2 * typical(self.rows) // (self.teams * units)
        return access.power_of_two_below(max(filling, _SECTOR // (self.teams * element_bytes)))

    def emit(self, kernel: Kernel) -> None:
        lds = kernel.allocate_lds(self.lds_bytes) if self.lds_bytes else None
        with kernel.thread.tiles(self.tiles) as tile:
            self.emit_rows(kernel, lds, self.rows_of(kernel.thread, tile))

    @property
    def tiles(self) -> int:
        return access.ceil_div(self.rows, self.teams * self.width)

    def rows_of(self, thread: Thread, tile: Index) -> Point:
        """Give the thread its place in a team, and the team its rows of a tile."""
        self.member = thread.id // self.spacing % self.lanes
        self.team = thread.id % self.teams if self.spacing > 1 else thread.id // self.lanes
        first, lane = (tile * self.teams + self.team) * self.width, lane_variable(self.width)
        return Point(spread_over(self.space, first + lane.index), lane)

    def emit_rows(self, kernel: Kernel, lds: Lds | None, rows: Point) -> None:
        self.load_early(kernel, rows)
        for number, (term, fold) in enumerate(self.folds.items()):
            total = self._own_total(kernel, fold, rows)
            total = self._team_total(kernel, fold, total, lds, number % 2)
            kernel.evaluator.provide(term, rows, total)
        for store in self.formulas.stores:
            self._finish(kernel, store, rows)

    def _chunk(self, rows: Point, columns: Sequence[Var], chunk: Index) -> list[Point]:
        """This thread's `vector` columns of a chunk: a point for each row, or for each column."""
        first = (chunk * self.lanes + self.member) * self.vector
        if self.is_across:
            return [rows.moved(spread_over(columns, first + v)) for v in range(self.vector)]
        lane = lane_variable(self.vector)
        along = spread_over(columns, first + lane.index)
        return [Point({**rows.at_lane(n).values, **along}, lane) for n in range(self.width)]

    def _chunks(self, length: int) -> int:
        """The most that a row can have."""
        return access.ceil_div(bounds(length)[1], self.lanes * self.vector)

    def _is_resident(self, length: int) -> bool:
        chunks = self._chunks(length)
        elements = chunks * self.vector * self.width
        most = _MOST_RESIDENT_ACROSS if self.is_across else self.most_resident
        return chunks <= _MOST_RESIDENT_CHUNKS and elements <= most

    def _walk(
        self,
        kernel: Kernel,
        rows: Point,
        columns: Sequence[Var],
        term: Term,
        carried: list[Value],
        visit: Callable[[list[list[Point]], list[Value]], list[Value]],
    ) -> list[Value]:
        """`carried = visit(chunks, carried)` over the whole row, a few chunks at a time."""
        length = math.prod(var.extent for var in columns)
        # Rows side by side make a chunk wider, and so does a term of many loads. Several such
        # chunks would spill.
        fitting = MOST_RESIDENT_ELEMENTS // (self.vector * self.width)
        batch = _CHUNKS_IN_FLIGHT if self.width == 1 else min(fitting, _CHUNKS_IN_FLIGHT)
        own = bottom_up([term], lambda x: () if x in self.folds else x.operands)
        loads = max(1, sum(isinstance(x, Load) for x in own)) * self.vector * self.width
        batch = max(1, min(batch, _MOST_LOADS_IN_FLIGHT // loads))
        batches = 0 if self._is_resident(length) else length // (batch * self.lanes * self.vector)

        def step(turn: Index, state: list[Value]) -> list[Value]:
            return visit(
                [self._chunk(rows, columns, turn * batch + n) for n in range(batch)], state
            )

        carried = kernel.thread.loop(batches, carried, step)
        # Where the length is open, so is how many of the last chunks are masked.
        rest = batch if isinstance(batches, Symbolic) else self._chunks(length) - batches * batch
        last = (constant(batches * batch + n) for n in range(rest))
        return visit([self._chunk(rows, columns, chunk) for chunk in last], carried)

    def load_early(self, kernel: Kernel, rows: Point) -> None:
        """A short row is all latency, so ask for its scales and biases before reducing it."""
        for store in self.formulas.stores:
            columns = store.domain[len(self.space) :]
            chunks = self._chunks(math.prod(var.extent for var in columns))
            if columns and chunks * self.vector * self.width <= _MOST_EARLY_ELEMENTS:
                for n in range(chunks):
                    for point in self._chunk(rows, columns, constant(n)):
                        kernel.evaluator.prefetch([store.term], point)

    def _own_total(self, kernel: Kernel, fold: Fold, rows: Point) -> Value:
        evaluator, combine = kernel.evaluator, fold.monoid.combine
        identity = fold.monoid.identity(fold.dtype)

        def accumulate(chunks: list[list[Point]], totals: list[Value]) -> list[Value]:
            for points in chunks:
                for point in points:
                    evaluator.prefetch([fold.body], point)
            for points in chunks:
                totals = [combine(total, element(point)) for total, point in zip(totals, points)]
            return totals

        def element(point: Point) -> Value:
            value, inside = evaluator.value(fold.body, point), point.guard([fold.var])
            return select(evaluator.where(inside, point.lane), value, identity) if inside else value

        first = self._chunk(rows, [fold.var], constant(0))
        totals = [Value.constant(identity, fold.dtype, point.lane.extent) for point in first]
        totals = self._walk(kernel, rows, [fold.var], fold.body, totals, accumulate)
        if self.is_across:
            return _pairwise(totals, combine)
        return Value.join([_pairwise(total.elements(), combine) for total in totals])

    def _team_total(
        self, kernel: Kernel, fold: Fold, total: Value, lds: Lds | None, region: int
    ) -> Value:
        """Folds use two regions in turn, so that one barrier each is enough."""
        thread, combine = kernel.thread, fold.monoid.combine
        # LDS brings a team's rows together again, so until then its lanes can share them out.
        owners = min(self.width, self.lanes_in_wave) if self.waves_in_team > 1 else 1
        for distance in (1 << bit for bit in range(self.lanes_in_wave.bit_length() - 1)):
            kept = given = total
            if distance < owners:
                is_odd = thread.holds(mask_of(self.member // distance % 2 - 1))
                evens, odds = (total.pick(range(n, total.lanes, 2)) for n in (0, 1))
                kept, given = select(is_odd, odds, evens), select(is_odd, evens, odds)
            total = combine(kept, thread.exchange(given, self.spacing * distance))
        if lds is None or self.waves_in_team == 1:
            return total
        partials = lds.view(region * self.partial_bytes, fold.dtype, self.partials)
        if self.waves_in_team * self.width > _MOST_PARTIALS_READ and self.width <= self.lanes:
            return self._total_in_two_steps(thread, fold, total, partials, owners)

        def cell(wave: Index) -> Index:
            if self.spacing > 1:
                return (wave * self.teams + self.team) * self.width
            return (self.team * self.waves_in_team + wave) * self.width

        with thread.when(mask_of(owners - 1 - self.member % self.lanes_in_wave)):
            own = cell(self.member // self.lanes_in_wave) + self.member % owners
            for number, part in enumerate(total.elements() if owners > 1 else [total]):
                partials.store_vector(part, own + number * owners)
        thread.barrier()
        waves = range(self.waves_in_team)
        return _pairwise(
            [partials.load_vector(cell(constant(n)), self.width) for n in waves], combine
        )

    def _total_in_two_steps(
        self, thread: Thread, fold: Fold, total: Value, partials: Memory, owners: int
    ) -> Value:
        """One thread combines the waves' totals of a row, and leaves the result in the first's.

        Neighbouring teams have neighbouring cells, so that they meet different banks.
        """
        rows = self.teams * self.width
        with thread.when(mask_of(owners - 1 - self.member % self.lanes_in_wave)):
            wave, row = self.member // self.lanes_in_wave, self.member % owners
            for number, part in enumerate(total.elements()):
                cell = wave * rows + (number * owners + row) * self.teams + self.team
                partials.store_vector(part, cell)
        thread.barrier()
        with thread.below(thread.id, rows) as own:
            waves = [partials.load(own + wave * rows) for wave in range(self.waves_in_team)]
            partials.store_vector(_pairwise(waves, fold.monoid.combine), own)
        thread.barrier()
        return Value.join([partials.load(self.team + n * self.teams) for n in range(self.width)])

    def _finish(self, kernel: Kernel, store: Store, rows: Point) -> None:
        evaluator, columns = kernel.evaluator, store.domain[len(self.space) :]
        if not columns:
            with kernel.thread.when(mask_of(self.member * -1)):
                evaluator.store(store, rows)
            return

        def write(chunks: list[list[Point]], _: list[Value]) -> list[Value]:
            points = [point for chunk in chunks for point in chunk]
            if not self._is_resident(math.prod(var.extent for var in columns)):
                for point in points:
                    evaluator.prefetch([store.term], point)
            for point in points:
                evaluator.store(store, point)
            return []

        self._walk(kernel, rows, columns, store.term, [], write)
