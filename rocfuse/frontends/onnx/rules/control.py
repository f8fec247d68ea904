"""Branches, loops and sequences. All are resolved when compiling, so none reaches the IR."""

from collections.abc import Sequence

from rocfuse.dialects.ops.rules import require, require_equal, require_fixed
from rocfuse.errors import Error
from rocfuse.frontends.onnx.node import Call, Calls, Node, Rules, Value
from rocfuse.frontends.onnx.rules.layout import split
from rocfuse.frontends.vocabulary.operations import (
    axis_of,
    concat,
    gather,
    reshape,
    squeeze,
    unsqueeze,
    where,
)
from rocfuse.frontends.vocabulary.tensors import Tensor, constant, integers

_MOST_ITERATIONS = 1024
_TOO_LONG = f"runs more than {_MOST_ITERATIONS} times, which is too many to unroll"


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
        return (yield Call(node["then_branch" if node.scalar(0) else "else_branch"], ()))
    # No kernel can trap, and what a select discards is not checked, so both are computed.
    then = yield Call(node["then_branch"], (), is_certain=False)
    otherwise = yield Call(node["else_branch"], (), is_certain=False)
    pairs = list(zip(then, otherwise))
    if all(isinstance(a, Tensor) and isinstance(b, Tensor) and a.type == b.type for a, b in pairs):
        return [where(reshape(node.x, ()), _tensor(a), _tensor(b)) for a, b in pairs]
    return then if node.scalar(0) else otherwise


def _stack(parts: Sequence[Value], axis: int) -> Tensor:
    require(parts, "has nothing to stack, so the shape of its result is unknown")
    return concat([unsqueeze(_tensor(part), axis) for part in parts], axis)


def _loop(node: Node) -> Calls:
    limit = node.scalar(0) if node.has(0) else None
    goes_on = bool(node.scalar(1)) if node.has(1) else True
    carried, body = _present(node.inputs[2:]), node["body"]
    require(len(body.output) > len(carried), "has a body with too few outputs")
    rows: list[list[Value]] = []
    while goes_on and (limit is None or len(rows) < limit):
        require(len(rows) < _MOST_ITERATIONS, _TOO_LONG)
        condition, *results = yield Call(body, [integers(len(rows)), constant(True), *carried])
        carried, row = results[: len(carried)], results[len(carried) :]
        rows.append(row)
        if node.has(1):
            known = _tensor(condition).known
            if known is None or known.size != 1:
                raise Error("ends on a condition that is not known when compiling")
            goes_on = bool(known.item())
    scanned = range(len(body.output) - 1 - len(carried))
    return [*carried, *(_stack([row[n] for row in rows], 0) for n in scanned)]


def _scan(node: Node) -> Calls:
    require(node.version >= 9, "is not supported before opset 9")
    inputs, count, body = node.tensors(), node["num_scan_inputs"], node["body"]
    require(1 <= count <= len(inputs), f"cannot scan {count} of its {len(inputs)} inputs")
    carried: list[Value] = list(inputs[:-count])
    outputs = len(body.output) - len(carried)

    def listed(name: str, length: int) -> list[int]:
        values: list[int] = node.get(name) or [0] * length
        require(len(values) == length, f"needs {length} values in '{name}'")
        return values

    scanned = list(zip(inputs[-count:], listed("scan_input_axes", count)))
    steps, *others = [x.shape[axis_of(x, axis)] for x, axis in scanned]
    require_equal([steps] * len(others), others, "scans inputs of unequal lengths")
    require_fixed([steps], "a length")
    require(steps <= _MOST_ITERATIONS, _TOO_LONG)
    rows = []
    for step in range(steps):
        elements = [
            gather(x, integers(-1 - step if backwards else step), axis)
            for (x, axis), backwards in zip(scanned, listed("scan_input_directions", count))
        ]
        results = yield Call(body, [*carried, *elements])
        carried, row = results[: len(carried)], results[len(carried) :]
        rows.append(row)
    layouts = zip(listed("scan_output_axes", outputs), listed("scan_output_directions", outputs))
    return carried + [
        _stack([row[n] for row in (rows[::-1] if backwards else rows)], axis)
        for n, (axis, backwards) in enumerate(layouts)
    ]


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
    return _sequence(node)[_position(node, 1, len(_sequence(node)) - 1)]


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
    is_squeezed = not node.has(1) and not node["keepdims"]
    return [tuple(squeeze(part, axis) if is_squeezed else part for part in parts)]


def _concat_from_sequence(node: Node) -> Tensor:
    items = _sequence(node)
    require(items, "has an empty sequence")
    return _stack(items, node["axis"]) if node["new_axis"] else concat(items, node["axis"])


RULES: Rules = {
    "Identity": lambda node: _present(node.inputs[:1]),
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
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
