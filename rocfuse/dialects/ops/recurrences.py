"""LSTM, GRU and the plain RNN, as in ONNX, but with the input already projected onto the gates."""

import math
from dataclasses import replace

from rocfuse.dialects.definition import Attribute, Definition, Element, Kind, Op, Syntax
from rocfuse.dialects.demands import Demand
from rocfuse.dialects.ops.rules import (
    require,
    require_equal,
    require_fixed,
    require_one_dtype,
    spell,
)
from rocfuse.elements.gate_functions import GateFunction, parse_functions
from rocfuse.elements.index import Index, Var
from rocfuse.elements.position import Position
from rocfuse.elements.recurrence import GATES, USUAL_FUNCTIONS, CellKind, Recurrence, State
from rocfuse.elements.site import Read, Site
from rocfuse.elements.terms import Literal, converted
from rocfuse.types.datatypes import FLOATS, INTEGERS, Shape, TensorType

DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
PEEPHOLES = ("input_peephole", "output_peephole", "forget_peephole")
"""What a State calls the three parts of an LSTM's `peepholes`."""

_INPUTS = ("projected", "weights", "bias?", "lengths?", "initial_h?", "initial_c?", "peepholes?")
_LENGTHS, _PEEPHOLES = 3, 6
_CELLS: dict[str, CellKind] = {f"rocfuse.{cell}": cell for cell in GATES}


def recurrence_of(op: Op) -> Recurrence:
    steps, batch, directions, _ = op.types[0].shape
    cell = _CELLS[op.name]
    return Recurrence(
        cell,
        op.types[0].dtype,
        Var("time", steps),
        Var("direction", directions),
        Var("row", batch),
        Var("unit", op.types[1].shape[2]),
        is_reversed=op["direction"] == "reverse",
        functions=_functions(op),
        clip=op["clip"],
        couples_input_and_forget=cell == "lstm" and op["input_forget"],
        resets_first=cell == "gru" and not op["linear_before_reset"],
        has_lengths=op.has(_LENGTHS),
        has_peepholes=op.has(_PEEPHOLES),
    )


def _functions(op: Op) -> tuple[tuple[GateFunction, ...], ...]:
    """Parse the activations of each direction. A single list may serve both."""
    listed, directions = parse_functions(op["activations"]), DIRECTIONS[op["direction"]]
    count = len(parse_functions(USUAL_FUNCTIONS[_CELLS[op.name]]))
    wanted = f"needs {count} activations for each direction, but has {len(listed)}"
    require(len(listed) in (count, count * directions), wanted)
    return (listed[:count], listed[-count:])[:directions]


def _infer(op: Op) -> list[TensorType]:
    direction = op["direction"]
    require(direction in DIRECTIONS, f"has the unknown direction '{direction}'")
    require(op["clip"] >= 0, f"has clip = {op['clip']}, which must be 0 or more")
    require(op.types[0].rank == 4, f"needs 'projected' of rank 4, not {op.types[0]}")
    require(op.types[1].rank == 3, f"needs 'weights' of rank 3, not {op.types[1]}")
    require_one_dtype(op, [n for n in range(len(op.inputs)) if n != _LENGTHS])
    if op.has(_LENGTHS):
        require(op.types[_LENGTHS].dtype in INTEGERS, "needs integers for 'lengths'")
    require_fixed(op.types[1].shape, "a shape of 'weights'")
    space = recurrence_of(op)
    for number, shape in enumerate(_input_shapes(space, DIRECTIONS[direction])):
        if op.has(number) and (given := op.types[number].shape) != shape:
            name = _INPUTS[number].rstrip("?")
            require_equal(shape, given, f"needs {spell(shape)} for '{name}', not {spell(given)}")
    results = range(1 + len(space.states))
    return [TensorType(space.position(number).shape, space.dtype) for number in results]


def _input_shapes(space: Recurrence, directions: int) -> list[Shape]:
    batch, hidden = space.row.extent, space.unit.extent
    gates, state = space.gate.extent * hidden, (directions, batch, hidden)
    return [
        (space.time.extent, batch, directions, gates),
        (directions, gates, hidden),
        (directions, gates),
        (batch,),
        state,
        state,
        (directions, 3 * hidden),
    ]


def _element(op: Op, site: Site) -> Element:
    """Every state depends on all of the inputs, so they are read apart from the site's mask."""
    space = recurrence_of(op)
    if op.types[0].size == 0:
        return Literal(space.dtype, 0)
    time, direction, row, unit = (var.index for var in space.domain(0))
    column = space.gate.index * space.unit.extent + unit
    places: dict[str, tuple[int, tuple[Index, ...]]] = {
        "projected": (0, (time, row, direction, column)),
        "weights": (1, (direction, column, space.source.index)),
        "bias": (2, (direction, column)),
        "lengths": (_LENGTHS, (row,)),
        "h": (4, (direction, row, unit)),
        "c": (5, (direction, row, unit)),
    }
    for number, name in enumerate(PEEPHOLES):
        places[name] = (_PEEPHOLES, (direction, unit + number * space.unit.extent))
    inputs = {}
    for name, (number, axes) in places.items():
        if op.has(number):
            inputs[name] = yield Read(number, Position.at(op.types[number].shape, axes), ())
    if space.has_lengths:
        inputs["lengths"] = replace(site, mask=()).within(inputs["lengths"], 0, space.time.extent)
    return converted(State(space.dtype.widened, site.result, site.at, inputs), space.dtype)


def _demand(op: Op) -> Demand | None:
    if not op.has(_LENGTHS):
        return None
    steps = op.types[0].shape[0]
    return Demand(_LENGTHS, f"sequence length {{}} is outside 0 to {steps}", ((0, steps),))


def _row(cell: CellKind, **own: Attribute) -> Definition:
    attributes = {
        "direction": Attribute("string", "forward"),
        "activations": Attribute("string", USUAL_FUNCTIONS[cell]),
        "clip": Attribute("f32", math.inf),
    }
    inputs = _INPUTS if cell == "lstm" else _INPUTS[:5]
    syntax = Syntax(clauses=tuple(name.rstrip("?") for name in inputs[2:]), segments=True)
    return Definition(
        f"rocfuse.{cell}",
        Kind.RECURRENCE,
        inputs,
        _infer,
        _element,
        attributes | own,
        FLOATS,
        syntax,
        demand=_demand,
    )


ROWS = (
    _row("lstm", input_forget=Attribute("bool", False)),
    _row("gru", linear_before_reset=Attribute("bool", False)),
    _row("rnn"),
)
