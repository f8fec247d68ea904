"""Sequences and optional values. They are resolved when compiling, so none reaches the IR."""

from rocfuse.dialects.ops.rules import require, require_fixed
from rocfuse.frontends.onnx.node import Node, Rules, Value
from rocfuse.frontends.onnx.rules.layout import split
from rocfuse.frontends.vocabulary.operations import axis_of, concat, gather, reshape, squeeze, stack
from rocfuse.frontends.vocabulary.tensors import Tensor, constant, integers
from rocfuse.support.errors import Error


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
        return gather(stack(items, 0), reshape(node.input(1), ()), 0, "signed")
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
    return stack(items, node["axis"]) if node["new_axis"] else concat(items, node["axis"])


RULES: Rules = {
    "Identity": lambda node: node.present(0)[:1],
    "SequenceEmpty": _sequence_construct,
    "SequenceConstruct": _sequence_construct,
    "SequenceLength": lambda node: integers(len(_sequence(node))),
    "SequenceAt": _sequence_at,
    "SequenceInsert": _sequence_insert,
    "SequenceErase": _sequence_erase,
    "SplitToSequence": _split_to_sequence,
    "ConcatFromSequence": _concat_from_sequence,
    "OptionalHasElement": lambda node: constant(node.has(0)),
    "OptionalGetElement": lambda node: node.present(0)[:1],
}
