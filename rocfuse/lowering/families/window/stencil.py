"""A kernel seen from its sliding window: the sum for one element, and the results that follow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rocfuse.dialects.perf_config import WindowConfig
from rocfuse.elements.index import Index, Var
from rocfuse.elements.position import Position
from rocfuse.elements.terms import Dot, Fold, Term
from rocfuse.lowering.analysis import access
from rocfuse.lowering.analysis.formulas import Formulas, trace_through
from rocfuse.lowering.analysis.kernel_graph import KernelGraph, Member
from rocfuse.lowering.analysis.placement import Placed, place_other_results, spread_forward
from rocfuse.support.errors import Error
from rocfuse.types.extents.symbolic import bounds, possibly, symbols_in, typical

CHANNEL = 1
_MOST_COPIES = 8
"""An epilogue such as a concat may have a thread store this many elements for each of its sums."""


@dataclass(frozen=True)
class Stencil:
    graph: KernelGraph
    window: Member
    formulas: Formulas
    """Their space has the axes of the window's result."""
    core: Dot | Fold

    @staticmethod
    def of(graph: KernelGraph, window: Member) -> "Stencil":
        """Raise Error unless all the results follow from the window's, element by element."""
        result, home = window.results[0], _placed(window, window.op.result.shape)
        placement = {result: home}
        spread_forward(graph, placement, resizing=True)
        place_other_results(graph, placement)
        formulas, element = trace_through(graph, home.domain, placement, result)
        core, axes = _sum_under(element), len(home.domain)
        copies = (math.prod(x.extent for x in store.domain[axes:]) for store in formulas.stores)
        if core not in formulas.terms or any(symbols_in(n) or n > _MOST_COPIES for n in copies):
            raise Error("its results do not follow the window, element by element")
        return Stencil(graph, window, formulas, core)

    def extended(self, extents: Sequence[int]) -> tuple[tuple[Var, ...], Dot | Fold]:
        """The sum over a larger space, where a tap is masked only by its own place in the image.

        Neighbouring results then share their loads, even if one of them lies past the edge.
        """
        result, home = self.window.results[0], _placed(self.window, extents)
        alone = KernelGraph(self.graph.members, self.graph.arguments, [])
        _, element = trace_through(alone, home.domain, {result: home}, result)
        return home.domain, _sum_under(element)

    @property
    def column_axis(self) -> int:
        return 2 + sliding_axes(self.window.op.result.shape[2:])[-1]

    @property
    def reads_along_channels(self) -> bool:
        samples = access.loads_under(self.core.operands[:1])
        heaviest = max(samples, key=access.footprint, default=None)
        stride = self.window.op["strides"][self.column_axis - 2]
        return heaviest is None or self._column_step(heaviest.offset) > stride

    @property
    def writes_along_channels(self) -> bool:
        return self._column_step(self.formulas.stores[0].offset) > 1

    def _column_step(self, offset: Index) -> float:
        """Roughly how far apart in memory the neighbours in a row are."""
        column = self.formulas.space[self.column_axis]
        steps = (abs(typical(n)) for atom, n in offset.factors.items() if column in atom.variables)
        return min(steps, default=math.inf)


def sliding_axes(pixels: Sequence[int]) -> list[int]:
    """The spatial axes of a block's rows, if it has any, and of its columns."""
    return [n for n, extent in enumerate(pixels) if possibly(extent > 1)][-2:] or [0]


def block_sides(config: WindowConfig, pixels: Sequence[int]) -> list[int]:
    """The extents of a thread's block along each spatial axis."""
    sides = dict(zip(reversed(sliding_axes(pixels)), (config.columns, config.rows)))
    return [min(sides.get(n, 1), bounds(extent)[1]) for n, extent in enumerate(pixels)]


def _placed(window: Member, extents: Sequence[int]) -> Placed:
    space = tuple(Var(f"axis{n}", extent) for n, extent in enumerate(extents))
    return Placed(Position.at(window.op.result.shape, (x.index for x in space)), space)


def _sum_under(element: Term) -> Dot | Fold:
    """A bias or a divisor comes after the sum among the operands."""
    while not isinstance(element, Dot | Fold):
        element = element.operands[0]
    return element
