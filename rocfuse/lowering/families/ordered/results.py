"""An ordered kernel's formulas, and storing the results that follow from its op."""

from dataclasses import dataclass

from rocfuse.dialects.ops.ordered import ordered_rows
from rocfuse.elements.index import Mask
from rocfuse.elements.ordered import Ordered, OrderedRows
from rocfuse.elements.value import Value
from rocfuse.lowering.analysis import access
from rocfuse.lowering.analysis.formulas import Formulas, trace
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.analysis.placement import place_ordered, place_other_results, spread_forward
from rocfuse.lowering.emit.evaluator import Evaluator, Point
from rocfuse.support.errors import Error


@dataclass(frozen=True)
class Results:
    space: OrderedRows
    formulas: Formulas
    terms: list[Ordered]
    """One for each of the op's results that is used. They all have the same value."""
    bytes_read: int
    bytes_written: int

    @staticmethod
    def of(graph: KernelGraph) -> "Results":
        if (core := graph.ordered) is None:
            raise Error("it has no scan, sort or suppression")
        home = place_ordered(core.op)
        placement = dict.fromkeys(core.results, home)
        spread_forward(graph, placement, resizing=True)
        place_other_results(graph, placement)
        formulas = trace(graph, home.domain, placement)
        terms = [term for term in formulas.terms if isinstance(term, Ordered)]
        is_in_place = all(term.at.is_same(home.position) for term in terms)
        if not terms or not is_in_place or any(x.domain != home.domain for x in formulas.stores):
            raise Error(f"the epilogue needs '{core.op.name}' at other places than its own")
        read, written = access.bytes_read(graph, formulas), sum(x.bytes for x in graph.result_types)
        return Results(ordered_rows(core.op), formulas, terms, read, written)

    def inputs(self, evaluator: Evaluator, point: Point) -> list[Value]:
        """The op's inputs at a row and a column."""
        terms = self.terms[0].inputs
        return [evaluator.value(term, point).spread(point.lane.extent) for term in terms]

    def store(self, evaluator: Evaluator, value: Value, point: Point, when: Mask = ()) -> None:
        """`value` is that of `terms` at a row and a place."""
        for term in self.terms:
            evaluator.provide(term, point, value)
        for store in self.formulas.stores:
            evaluator.store(store, point, when)
