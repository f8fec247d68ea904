"""`rocfuse.if` and `rocfuse.loop`, whose branches and bodies are functions of their own.

So no pass needs to know of regions. A body has one caller. Its own symbols get their values from
the extents and shapes that it is passed, so what it assumes of them holds only while it runs. The
caller's new symbols get theirs from the shapes that come back.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects.attributes import read_attributes, write_attributes
from rocfuse.dialects.definition import Attribute
from rocfuse.dialects.dispatch import BODY, is_body
from rocfuse.mlir import ir
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType

IF = "rocfuse.if"
"""Runs `then_body` if the expression `condition` is not 0, and otherwise `else_body`."""
LOOP = "rocfuse.loop"
"""Runs `body` up to `trips` times. Its first `carried` arguments are its results of the last trip.

The op's other results stack the body's other results. If it is `conditional`, the body has one
more result at the end, an i64, and the loop stops after a trip that makes it 0.
"""

_EXTENTS = Attribute("extents", ())
ATTRIBUTES = {
    IF: {"condition": Attribute("extent"), "then_extents": _EXTENTS, "else_extents": _EXTENTS},
    LOOP: {
        "trips": Attribute("extent"),
        "carried": Attribute("i64", 0),
        "conditional": Attribute("bool", False),
        "extents": _EXTENTS,
    },
}
BODY_ATTRIBUTES = {BODY: _EXTENTS}
PREFIXES = {IF: ("then_", "else_"), LOOP: ("",)}
"""Each call has an attribute `body`, an attribute `extents` and operands `ins`, with its prefix."""
_SEGMENTS = "operandSegmentSizes"


@dataclass(frozen=True)
class Call:
    body: str
    operands: Sequence[ir.Value]
    extents: Sequence[int]


def is_control(op: ir.Operation) -> bool:
    return op.name in PREFIXES


def create(
    name: str, calls: Sequence[Call], results: Sequence[ir.Type], settings: Mapping[str, int]
) -> ir.Operation:
    """`settings` are the attributes that are not those of a call."""
    prefixed = list(zip(PREFIXES[name], calls, strict=True))
    extents = {f"{prefix}extents": tuple(call.extents) for prefix, call in prefixed}
    attributes = write_attributes(ATTRIBUTES[name], {**settings, **extents})
    attributes |= {f"{prefix}body": ir.FlatSymbolRefAttr.get(x.body) for prefix, x in prefixed}
    if len(calls) > 1:
        attributes[_SEGMENTS] = ir.DenseI32ArrayAttr.get([len(x.operands) for x in calls])
    operands = [value for call in calls for value in call.operands]
    return ir.Operation.create(name, list(results), operands, attributes)


def settings_of(op: ir.Operation) -> dict[str, int]:
    values = read_attributes(ATTRIBUTES[op.name], op.attributes)
    return {key: value for key, value in values.items() if not key.endswith("extents")}


def calls_of(op: ir.Operation) -> list[Call]:
    values, operands, calls = read_attributes(ATTRIBUTES[op.name], op.attributes), op.operands, []
    counts = list(op.attributes[_SEGMENTS]) if op.name == IF else [len(operands)]
    for number, prefix in enumerate(PREFIXES[op.name]):
        if not isinstance(body := op.attributes.get(f"{prefix}body"), ir.FlatSymbolRefAttr):
            raise Error(f"needs a symbol for '{prefix}body'")
        own = list(operands)[sum(counts[:number]) :][: counts[number]]
        calls.append(Call(body.value, own, values[f"{prefix}extents"]))
    return calls


def extents_of(body: ir.Operation) -> tuple[int, ...]:
    extents: tuple[int, ...] = read_attributes(BODY_ATTRIBUTES, body.attributes)[BODY]
    return extents


def verify(op: ir.Operation, functions: Mapping[str, ir.Operation]) -> None:
    """Extents are left to the run, as each side has its own symbols."""
    settings, results = settings_of(op), _kinds(op.results.types)
    for call in calls_of(op):
        if (body := functions.get(call.body)) is None or not is_body(body):
            raise Error(f"needs a function @{call.body} that has the attribute '{BODY}'")
        signature = body.attributes["function_type"].value
        taken, given = _kinds(signature.inputs[1:]), _kinds(signature.results)
        if taken != _kinds(x.type for x in call.operands):
            raise Error(f"passes other ranks or element types than @{call.body} takes")
        if len(call.extents) != len(extents_of(body)):
            raise Error(f"passes another number of extents than @{call.body} takes")
        if op.name == LOOP:
            count = settings["carried"]
            if settings["conditional"] and (not given or given.pop() != (0, DType.I64)):
                raise Error(f"needs a tensor<i64> as the last result of @{call.body}")
            if not 0 <= count <= min(len(taken), len(given)) or taken[:count] != given[:count]:
                raise Error(f"cannot carry {count} results of @{call.body} to its arguments")
            given[count:] = [(rank + 1, dtype) for rank, dtype in given[count:]]
        if given != results:
            raise Error(f"has other ranks or element types than @{call.body} gives")


def _kinds(types: Iterable[ir.Type]) -> list[tuple[int, DType]]:
    kinds = []
    for given in types:
        if (tensor := mlir.describe(given)) is None or not tensor.is_static:
            raise Error(f"needs tensors whose extents are numbers or expressions, not {given}")
        kinds.append((tensor.rank, tensor.dtype))
    return kinds
