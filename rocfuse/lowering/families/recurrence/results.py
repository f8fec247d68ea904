"""A recurrent kernel's formulas, and storing the results that follow from its states."""

from collections.abc import Mapping
from dataclasses import dataclass

from rocfuse.dialects.ops.recurrences import recurrence_of
from rocfuse.elements.convert import convert
from rocfuse.elements.index import Mask
from rocfuse.elements.recurrence import Recurrence, State
from rocfuse.elements.terms import Term
from rocfuse.elements.value import Value, select
from rocfuse.lowering.analysis.formulas import Formulas, Store, trace
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.analysis.placement import place_states, spread_forward
from rocfuse.lowering.emit.evaluator import Evaluator, Point
from rocfuse.support.errors import Error
from rocfuse.support.traversal import bottom_up
from rocfuse.types.datatypes import DType


@dataclass(frozen=True)
class Results:
    space: Recurrence
    formulas: Formulas
    sources: Mapping[Store, list[State]]
    """The states that each of the kernel's results is computed from: all final, or none."""

    @staticmethod
    def of(graph: KernelGraph) -> "Results":
        if graph.recurrence is None:
            raise Error("it has no recurrent op")
        op = graph.recurrence.op
        space, placement = recurrence_of(op), dict(zip(graph.recurrence.results, place_states(op)))
        spread_forward(graph, placement, resizing=False)
        formulas = trace(graph, space.domain(0), placement)
        sources = {store: _sources(store, space) for store in formulas.stores}
        return Results(space, formulas, sources)

    @property
    def inputs(self) -> Mapping[str, Term]:
        return next(iter(self.sources.values()))[0].inputs

    def is_before_end(self, evaluator: Evaluator, point: Point, final: bool) -> Value | None:
        """Whether the row's sequence reaches the point's time, or if `final`, any time."""
        if not self.space.has_lengths:
            return None
        length = evaluator.value(self.inputs["lengths"], point)
        if final:
            return length > 0
        wide = DType.UI64 if length.dtype.is_unsigned else DType.I64
        time = evaluator.thread.number(point.values[self.space.time])
        return convert(time, wide) < convert(length, wide)

    def store(
        self, evaluator: Evaluator, values: Mapping[int, Value], point: Point, when: Mask = ()
    ) -> None:
        """`values` are the op's results at `point`, by number. Past its end a sequence is zero."""
        for store, states in self.sources.items():
            if states[0].result in values:
                is_live = self.is_before_end(evaluator, point, final=0 not in values)
                for state in states:
                    value = values[state.result]
                    given = value if is_live is None else select(is_live, value, 0)
                    evaluator.provide(state, point, given)
                evaluator.store(store, point, when)


def _sources(store: Store, space: Recurrence) -> list[State]:
    def is_own(state: State) -> bool:
        number = state.result
        return store.domain == space.domain(number) and state.at.is_same(space.position(number))

    terms = bottom_up([store.term], lambda term: () if isinstance(term, State) else term.operands)
    states = [term for term in terms if isinstance(term, State)]
    if not states or not all(map(is_own, states)):
        raise Error("the epilogue needs states of the recurrence from other places than its own")
    return states
