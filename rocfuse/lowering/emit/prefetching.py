"""A loop whose turns each start the loads of the next, which wait in registers."""

from collections.abc import Callable, Sequence
from itertools import starmap

from rocfuse.elements.index import ZERO, Index, constant
from rocfuse.elements.terms import Load
from rocfuse.elements.value import Value
from rocfuse.lowering.emit.evaluator import Evaluator, Point

Loads = Sequence[tuple[Load, Point]]


def prefetching_loop(
    evaluator: Evaluator,
    count: int,
    loads_of: Callable[[Index], Loads],
    carried: list[Value],
    body: Callable[[Index, list[Value]], list[Value]],
) -> list[Value]:
    """`carried = body(turn, carried)` for each turn, whose loads have all been started before."""
    thread, own = evaluator.thread, len(carried)

    def request(turn: Index) -> list[Value]:
        return list(starmap(evaluator.value, loads_of(turn)))

    def finish(turn: Index, state: list[Value]) -> list[Value]:
        for (load, point), value in zip(loads_of(turn), state[own:]):
            evaluator.provide(load, point, value)
        return body(turn, state[:own])

    def step(turn: Index, state: list[Value]) -> list[Value]:
        ahead = request(turn + 1)
        thread.backend.keep_order()
        return finish(turn, state) + ahead

    if count == 0:
        return carried
    state = thread.loop(count - 1, carried + request(ZERO), step, may_unroll=False)
    return finish(constant(count - 1), state)
