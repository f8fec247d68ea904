"""How symbols get their values where a branch or a loop body is entered and left."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from rocfuse.runtime.format.template import Body, Control, Formula, Port
from rocfuse.runtime.shapes.solving import Binding
from rocfuse.support.errors import Error
from rocfuse.types.extents.symbolic import symbols_in

Expression = Callable[[Formula], int]
Walk = Callable[[range, set[str]], None]
"""Prepares some stages, given the symbols that have values before them. It adds those they give."""


@dataclass(frozen=True)
class BodyPlan:
    form: Body
    stages: range
    entry: Binding
    """It takes the extents that are passed, and then the operands' shapes."""


@dataclass(frozen=True)
class ControlPlan:
    form: Control
    bodies: Sequence[BodyPlan]
    exit: Binding
    """It takes the results' shapes."""


def plan_control(
    control: Control, start: int, known: Collection[str], expression: Expression, walk: Walk
) -> ControlPlan:
    """`start` is the first stage of its first body, and `known` symbols have values."""
    bodies = []
    for body in control.bodies:
        passed = [(f"'{outer}'", inner) for outer, inner in body.extents]
        axes = [*passed, *_axes(body.arguments, "argument")]
        entry = Binding([(what, expression(x)) for what, x in axes], known, control.where)
        bodies.append(BodyPlan(body, range(start, start + body.stages), entry))
        _require_known(body.caller_formulas(), known, expression)
        walk(bodies[-1].stages, inside := {*known, *entry.symbols})
        _require_known((n for port in body.results for n in port.shape), inside, expression)
        start += body.stages
    _require_known([control.count], known, expression)
    results = [(what, expression(x)) for what, x in _axes(control.results, "result")]
    return ControlPlan(control, bodies, Binding(results, known, control.where))


def _axes(ports: Sequence[Port], noun: str) -> list[tuple[str, Formula]]:
    return [
        (f"axis {axis} of {noun} {number}", extent)
        for number, port in enumerate(ports)
        for axis, extent in enumerate(port.shape)
    ]


def _require_known(
    formulas: Iterable[Formula], known: Collection[str], expression: Expression
) -> None:
    for symbol in symbols_in(*map(expression, formulas)):
        if symbol.name not in known:
            raise Error(f"invalid program: a branch or a loop needs {symbol.name!r} too early")
