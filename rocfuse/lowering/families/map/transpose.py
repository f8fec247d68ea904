"""Elementwise kernels whose inputs run across their results: a tile is turned over in LDS.

read:   threads run along `across`, compute what depends on the transposed inputs, and stage it
write:  threads run along `along`, pick the staged values up, and compute the rest
"""

import math
from dataclasses import dataclass

from rocfuse.dialects.perf_config import TransposeConfig
from rocfuse.elements.index import DivMod, Index, Mask, Var
from rocfuse.elements.terms import Load, Term
from rocfuse.lowering.analysis import access
from rocfuse.lowering.analysis.formulas import Formulas, map_formulas
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.evaluator import Point
from rocfuse.lowering.emit.kernel import Kernel, require_lds
from rocfuse.lowering.emit.lanes import lane_variable
from rocfuse.lowering.emit.schedule import Schedule, shares, thread_count
from rocfuse.lowering.emit.thread import Thread
from rocfuse.support.errors import Error
from rocfuse.support.traversal import bottom_up
from rocfuse.targets.architectures import VECTOR_BYTES, Architecture
from rocfuse.types.extents.symbolic import content, possibly, surely

_MOST_STAGED = 4
_MOST_VECTORS_PER_THREAD = 64


@dataclass(frozen=True)
class TransposePlan:
    """A kernel's formulas over (outer, across, along), and the terms that pass through LDS."""

    formulas: Formulas
    staged: list[Term]

    @property
    def across(self) -> Var:
        return self.formulas.space[1]

    @property
    def along(self) -> Var:
        return self.formulas.space[2]

    @property
    def read_vector(self) -> int:
        return access.widest_vector(access.loads_under(self.staged), self.across, *self.staged)

    @property
    def write_vector(self) -> int:
        stored = (store.term for store in self.formulas.stores)
        return access.widest_vector(self.formulas.loads, self.along, *stored)


def plan_transpose(graph: KernelGraph, flat: Formulas) -> TransposePlan | None:
    """How the kernel's largest transposed input lies against its results, if it has one."""
    [element] = flat.space
    if any(store.domain != flat.space for store in flat.stores):
        return None
    for load in sorted(flat.loads, key=access.footprint, reverse=True):
        digits = [a for a in load.offset.factors if isinstance(a, DivMod) and a.of == element.index]
        coarse = (digit for digit in digits if possibly(digit.divisor != 1))
        unit = next((digit for digit in coarse if load.offset.factors[digit] == 1), None)
        # Without a finer digit the input is broadcast along the result, not transposed.
        if unit is None or not any(_is_finer(digit, unit) for digit in digits):
            continue
        across = unit.high + 1
        outer, rest = divmod(element.extent, across * unit.divisor)
        if rest == 0:
            formulas = map_formulas(graph, (outer, across, unit.divisor))
            if staged := _terms_to_stage(formulas):
                return TransposePlan(formulas, staged[:_MOST_STAGED])
    return None


def _is_finer(a: DivMod, b: DivMod) -> bool:
    return possibly(a.divisor != b.divisor) and surely(a.divisor <= b.divisor)


def _terms_to_stage(formulas: Formulas) -> list[Term]:
    """The largest terms that read transposed inputs and none that are not."""
    _, across, along = formulas.space
    transposed: set[Term] = set()
    straight: set[Term] = set()
    for term in formulas.terms:
        if isinstance(term, Load) and {across, along} <= set(term.variables):
            (transposed if access.runs_along(term.offset, across) else straight).add(term)
        for kind in (transposed, straight):
            if not kind.isdisjoint(term.operands):
                kind.add(term)
    bound = set(formulas.space)
    fit = {term for term in transposed - straight if bound.issuperset(term.variables)}
    roots = (store.term for store in formulas.stores)
    return [t for t in bottom_up(roots, lambda t: () if t in fit else t.operands) if t in fit]


class Transpose(Schedule):
    def __init__(
        self, plan: TransposePlan, config: TransposeConfig, architecture: Architecture
    ) -> None:
        self.plan, self.formulas, self.architecture = plan, plan.formulas, architecture
        self.threads = thread_count(config.waves, architecture)
        self.across, self.along = config.read, config.write
        self.size = self.across * self.along
        self.read_lane = self._lane(plan.read_vector, plan.across, self.across)
        self.write_lane = self._lane(plan.write_vector, plan.along, self.along)
        narrowest = min(self.read_lane.extent, self.write_lane.extent)
        if self.size > _MOST_VECTORS_PER_THREAD * self.threads * narrowest:
            raise Error(f"a tile of {self.size} elements is too large for {self.threads} threads")
        self.sizes = [
            access.ceil_div(self.size * term.dtype.bytes, VECTOR_BYTES) * VECTOR_BYTES
            for term in plan.staged
        ]
        require_lds(sum(self.sizes), architecture)

    def _lane(self, widest: int, var: Var, tile_extent: int) -> Var:
        # A tile that spans its axis is contiguous from row to row, so vectors may cross rows.
        width = math.gcd(widest, self.size if tile_extent == var.extent else tile_extent)
        if self.architecture.needs_alignment and possibly(tile_extent != var.extent):
            width = content(width, var.extent)
        return lane_variable(min(width, access.power_of_two_below(self.size // self.threads)))

    def emit(self, kernel: Kernel) -> None:
        thread, evaluator, staged = kernel.thread, kernel.evaluator, self.plan.staged
        lds = kernel.allocate_lds(sum(self.sizes))
        stages = [
            lds.view(sum(self.sizes[:n]), term.dtype, self.size) for n, term in enumerate(staged)
        ]
        outer, across, along = self.formulas.space
        rows = access.ceil_div(across.extent, self.across)
        columns = access.ceil_div(along.extent, self.along)
        with thread.tiles(outer.extent * rows * columns) as tile:
            corner = {
                outer: tile // (rows * columns),
                across: tile // columns % rows * self.across,
                along: tile % columns * self.along,
            }
            reads = self._visits(thread, corner, reading=True)
            writes = self._visits(thread, corner, reading=False)
            for point, _, _ in reads:
                evaluator.prefetch(staged, point)
            for point, _, _ in writes:
                evaluator.prefetch(
                    (store.term for store in self.formulas.stores), point, skip=staged
                )
            for point, cell, mine in reads:
                for term, stage in zip(staged, stages):
                    stage.store(evaluator.value(term, point), cell, point.lane, mine)
            thread.barrier()
            for point, cell, mine in writes:
                for term, stage in zip(staged, stages):
                    evaluator.provide(term, point, stage.load(cell, point.lane))
                for store in self.formulas.stores:
                    evaluator.store(store, point, mine)

    def _visits(
        self, thread: Thread, corner: dict[Var, Index], *, reading: bool
    ) -> list[tuple[Point, Index, Mask]]:
        """List a thread's vectors in one phase, each with its place in LDS."""
        lane = self.read_lane if reading else self.write_lane
        visits = []
        for share in shares(thread, self.size // lane.extent):
            element = share.number * lane.extent + lane.index
            if reading:
                across, along = element % self.across, element // self.across
            else:
                across, along = element // self.along, element % self.along
            values = dict(corner)
            values[self.plan.across] += across
            values[self.plan.along] += along
            visits.append((Point(values, lane), self._cell(across, along), share.mine))
        return visits

    def _cell(self, across: Index, along: Index) -> Index:
        """Rows are rotated by whole vectors, so that a column's readers meet different banks."""
        width = self.read_lane.extent
        if self.across % width:
            return along * self.across + across
        chunk = (across // width + along // self.write_lane.extent) % (self.across // width)
        return along * self.across + chunk * width + across % width
