"""Branches, loops and sequences. All are resolved when compiling, so none reaches the IR."""

import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx

from rocfuse.dialects.ops.rules import require, require_equal, require_fixed
from rocfuse.frontends.onnx.liveness import with_carried
from rocfuse.frontends.onnx.loading import dtype_of
from rocfuse.frontends.onnx.node import Calls, Node, Rule, Rules, SubgraphCall, Value
from rocfuse.frontends.onnx.rules.layout import split
from rocfuse.frontends.vocabulary.operations import (
    axis_of,
    concat,
    expand,
    flip,
    gather,
    narrow,
    pad,
    reshape,
    squeeze,
    transpose,
    unsqueeze,
    where,
)
from rocfuse.frontends.vocabulary.tensors import Tensor, constant, integers
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType, TensorType

_MOST_ITERATIONS = 1024
_TOO_LONG = f"runs more than {_MOST_ITERATIONS} times, which is too many to unroll"
_PLACEHOLDER = TensorType((), DType.I1)

Columns = Generator[SubgraphCall, list[Value], list[Tensor]]


def _tensor(value: Value | None) -> Tensor:
    if not isinstance(value, Tensor):
        raise Error("needs a tensor where it has a sequence or nothing")
    return value


def _present(values: Sequence[Value | None]) -> list[Value]:
    present = [value for value in values if value is not None]
    require(len(present) == len(values), "lacks an input")
    return present


def _if(node: Node) -> Calls:
    if node.x.elements is not None:
        return (yield SubgraphCall(node["then_branch" if node.scalar(0) else "else_branch"], ()))
    # No kernel can trap, and what a select discards is not checked, so both are computed.
    then = yield SubgraphCall(node["then_branch"], (), is_certain=False)
    otherwise = yield SubgraphCall(node["else_branch"], (), is_certain=False)
    pairs = list(zip(then, otherwise))
    if all(isinstance(a, Tensor) and isinstance(b, Tensor) and a.type == b.type for a, b in pairs):
        return [where(reshape(node.x, ()), _tensor(a), _tensor(b)) for a, b in pairs]
    return then if node.scalar(0) else otherwise


def _stack(parts: Sequence[Value], axis: int) -> Tensor:
    return concat([unsqueeze(_tensor(part), axis) for part in parts], axis)


def _columns(trip: SubgraphCall, rows: list[list[Value]], first: int) -> Columns:
    """The body's outputs from `first` on, each stacked over the trips that gave `rows`.

    With no trips, the types come from converting one, or failing that from the model.
    """
    assert isinstance(trip.body, onnx.GraphProto) and trip.wanted is not None
    numbers = range(first, len(trip.body.output))
    if rows:
        return [_stack([row[n] for row in rows], 0) for n in numbers]
    wanted = [n for n in numbers if n in trip.wanted]
    row = yield replace(trip, wanted=wanted, may_fail=True, is_certain=False)
    types = {n: _tensor(row[n]).type if row else _declared(trip.body.output[n]) for n in wanted}
    return [_zeros(types.get(n, _PLACEHOLDER), 0) for n in numbers]


def _declared(output: onnx.ValueInfoProto) -> TensorType:
    """An open extent is 0, as in onnxruntime."""
    tensor = output.type.tensor_type
    require(tensor.elem_type, f"makes no trips, and the type of '{output.name}' is unknown")
    shape = tuple(max(d.dim_value, 0) for d in tensor.shape.dim)
    return TensorType(shape, dtype_of(tensor.elem_type))


def _zeros(tensor: TensorType, *counts: int) -> Tensor:
    return expand(constant(0, tensor.dtype), (*counts, *tensor.shape))


def _loop_outputs(body: onnx.GraphProto, count: int, wanted: list[int]) -> set[int]:
    """The outputs of the body that are needed, where `count` values are carried."""
    return with_carried(body, [0, *(1 + n for n in wanted)], {1 + n: 2 + n for n in range(count)})


def _unread_by_loop(attributes: Mapping[str, Any], inputs: int, wanted: list[int]) -> list[int]:
    needed = _loop_outputs(attributes["body"], inputs - 2, wanted)
    return [number for number in range(2, inputs) if number - 1 not in needed]


def _loop(node: Node) -> Calls:
    """As in onnxruntime, the body's condition counts even if the node has none to start with."""
    limit = node.scalar(0) if node.has(0) else math.inf
    carried, body = _present(node.inputs[2:]), node["body"]
    count = len(carried)
    require(len(body.output) > count, "has a body with too few outputs")
    wanted = _loop_outputs(body, count, node.wanted)
    # The trip's number and the condition are vectors if the body declares them so.
    shapes = [(1,) * len(x.type.tensor_type.shape.dim) for x in body.input[:2]]
    rows: list[list[Value]] = []

    def trip() -> SubgraphCall:
        counters = map(reshape, (integers(len(rows)), constant(True)), shapes)
        return SubgraphCall(body, [*counters, *carried], wanted)

    while len(rows) < limit and (
        _goes_on(rows[-1][0]) if rows else not node.has(1) or node.scalar(1)
    ):
        require(len(rows) < _MOST_ITERATIONS, _TOO_LONG)
        rows.append((yield trip()))
        carried = rows[-1][1 : 1 + count]
    return [*carried, *(yield from _columns(trip(), rows, 1 + count))]


def _goes_on(condition: Value) -> bool:
    known = _tensor(condition).known
    if known is None or known.size != 1:
        raise Error("ends on a condition that is not known when compiling")
    return bool(known.item())


def _listed(node: Node, name: str, length: int) -> list[int]:
    values: list[int] = node.get(name) or [0] * length
    require(len(values) == length, f"needs {length} values in '{name}'")
    return values


def _unread_by_scan(attributes: Mapping[str, Any], inputs: int, wanted: list[int]) -> set[int]:
    body, states = attributes["body"], range(inputs - max(attributes["num_scan_inputs"], 0))
    if inputs > len(body.input):
        return set()  # in opset 8 the lengths come first, and every state has the batch's axis
    return set(states) - with_carried(body, wanted, {n: n for n in states})


def _scan(node: Node) -> Calls:
    count, first = node["num_scan_inputs"], int(node.version < 9)
    inputs = [node.input(number) for number in range(first, len(node.inputs))]
    require(1 <= count <= len(inputs), f"cannot scan {count} of its {len(inputs)} inputs")
    states, scanned = inputs[:-count], inputs[-count:]
    require(len(node["body"].output) >= len(states), "has a body with too few outputs")
    if first:
        return (yield from _scan_batch(node, states, scanned))
    axes = _listed(node, "scan_input_axes", count)
    scanned = [_moved(x, axis, 0) for x, axis in zip(scanned, axes)]
    results = yield from _scan_along(node, states, scanned, "scan_input_directions")
    finals, columns = results[: len(states)], results[len(states) :]
    layouts = (_listed(node, f"scan_output_{key}", len(columns)) for key in ("axes", "directions"))
    return finals + [
        _moved(flip(x, 0) if backwards else x, 0, axis) if node.wants(number) else x
        for number, (x, axis, backwards) in enumerate(zip(columns, *layouts), len(finals))
    ]


def _moved(x: Tensor, axis: int, place: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(axis_of(x, place), order.pop(axis_of(x, axis)))
    return transpose(x, order)


def _common_length(parts: Sequence[Tensor], axis: int) -> int:
    length, *others = [x.shape[axis_of(x, axis)] for x in parts]
    require_equal([length] * len(others), others, "scans inputs of unequal lengths")
    require_fixed([length], "a length")
    require(length <= _MOST_ITERATIONS, _TOO_LONG)
    return length


def _scan_along(node: Node, states: list[Tensor], scanned: list[Tensor], turns: str) -> Columns:
    """The last states and the stacked outputs, of a scan along the first axis."""
    body, count = node["body"], len(states)
    wanted = with_carried(body, node.wanted, {n: n for n in range(count)})
    directions = _listed(node, turns, len(scanned))
    rows: list[list[Value]] = []
    for step in range(_common_length(scanned, 0)):
        places = (integers(-1 - step if backwards else step) for backwards in directions)
        elements = [gather(x, place, 0) for x, place in zip(scanned, places)]
        rows.append((yield SubgraphCall(body, [*states, *elements], wanted)))
        states = list(map(_tensor, rows[-1][:count]))
    samples = [_zeros(TensorType(x.shape[1:], x.dtype)) for x in scanned]
    return states + (
        yield from _columns(SubgraphCall(body, [*states, *samples], wanted), rows, count)
    )


def _scan_batch(node: Node, states: list[Tensor], scanned: list[Tensor]) -> Columns:
    """Opset 8 scans each item of a batch, up to its own length, and pads the outputs with zeros."""
    batch, steps = _common_length(states + scanned, 0), _common_length(scanned, 1)
    lengths = node.required_integers(0) if node.has(0) else [steps] * batch
    require(
        0 < len(lengths) == batch, "needs a batch that is not empty, and a length for each item"
    )
    items = []
    for item, length in enumerate(lengths):
        require(0 <= length <= steps, f"has sequence_lens outside 0 to {steps}")
        starts = [gather(x, integers(item), 0) for x in states]
        parts = [narrow(gather(x, integers(item), 0), 0, 0, length) for x in scanned]
        results = yield from _scan_along(node, starts, parts, "directions")
        padded = [pad(x, 0, 0, steps - length) for x in results[len(states) :]]
        items.append(results[: len(states)] + padded)
    return [_stack(column, 0) for column in zip(*items)]


def _sequence(node: Node) -> tuple[Tensor, ...]:
    value = node.inputs[0]
    if not isinstance(value, tuple):
        raise Error("needs a sequence")
    return value


def _sequence_construct(node: Node) -> list[Value]:
    return [tuple(node.tensors())]


def _position(node: Node, number: int, last: int) -> int:
    length = len(_sequence(node))
    position = int(node.scalar(number)) if node.has(number) else last
    require(-length <= position <= last, f"has position {position} in a sequence of {length}")
    return position + length if position < 0 else position


def _sequence_at(node: Node) -> Tensor:
    items = _sequence(node)
    if node.input(1).known is None and len({x.type for x in items}) == 1:
        return gather(_stack(items, 0), reshape(node.input(1), ()), 0, "signed")
    return items[_position(node, 1, len(items) - 1)]


def _sequence_insert(node: Node) -> list[Value]:
    items = _sequence(node)
    position = _position(node, 2, len(items))
    return [(*items[:position], node.input(1), *items[position:])]


def _sequence_erase(node: Node) -> list[Value]:
    items = _sequence(node)
    position = _position(node, 1, len(items) - 1)
    return [items[:position] + items[position + 1 :]]


def _split_to_sequence(node: Node) -> list[Value]:
    x, axis = node.x, axis_of(node.x, node["axis"])
    if node.has(1) and node.input(1).rank:
        return [tuple(split(x, axis, node.required_integers(1)))]
    extent, size = x.shape[axis], int(node.scalar(1)) if node.has(1) else 1
    require_fixed([extent], "a number of parts")
    require(size > 0 and extent <= size * 2**16, f"cannot split {extent} into parts of {size}")
    parts = split(x, axis, [min(size, extent - start) for start in range(0, extent, size)])
    # PyTorch writes `unbind` with a `split` of 1, for which the standard would ignore `keepdims`.
    is_squeezed = size == 1 and not node["keepdims"]
    return [tuple(squeeze(part, axis) if is_squeezed else part for part in parts)]


def _concat_from_sequence(node: Node) -> Tensor:
    items = _sequence(node)
    require(items, "has an empty sequence")
    return _stack(items, node["axis"]) if node["new_axis"] else concat(items, node["axis"])


RULES: Rules = {
    "Identity": lambda node: _present(node.inputs[:1]),
    "If": _if,
    "Loop": Rule(_loop, unread=_unread_by_loop),
    "Scan": Rule(_scan, unread=_unread_by_scan),
    "SequenceEmpty": _sequence_construct,
    "SequenceConstruct": _sequence_construct,
    "SequenceLength": lambda node: integers(len(_sequence(node))),
    "SequenceAt": _sequence_at,
    "SequenceInsert": _sequence_insert,
    "SequenceErase": _sequence_erase,
    "SplitToSequence": _split_to_sequence,
    "ConcatFromSequence": _concat_from_sequence,
    "OptionalHasElement": lambda node: constant(node.has(0)),
    "OptionalGetElement": lambda node: _present(node.inputs[:1]),
}
