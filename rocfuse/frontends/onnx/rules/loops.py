"""`Loop` and `Scan`, each as an `Iteration`."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from rocfuse.dialects.ops.rules import require, require_equal, require_fixed
from rocfuse.frontends.onnx.liveness import with_carried
from rocfuse.frontends.onnx.node import Calls, Node, Rule, Rules, Value, as_tensor
from rocfuse.frontends.onnx.rules.iteration import MOST_UNROLLED, Iteration, Outputs, iterate
from rocfuse.frontends.symbols import TYPICAL_EXTENT
from rocfuse.frontends.vocabulary.operations import (
    axis_of,
    flip,
    gather,
    narrow,
    pad,
    reshape,
    stack,
    transpose,
    where,
)
from rocfuse.frontends.vocabulary.tensors import Tensor, constant, integers
from rocfuse.types.extents.atoms import LARGEST
from rocfuse.types.extents.symbolic import typical


def _loop_outputs(body: onnx.GraphProto, count: int, wanted: list[int]) -> set[int]:
    """The outputs of the body that are needed, where `count` values are carried."""
    return with_carried(body, [0, *(1 + n for n in wanted)], {1 + n: 2 + n for n in range(count)})


def _unread_by_loop(attributes: Mapping[str, Any], inputs: int, wanted: list[int]) -> list[int]:
    needed = _loop_outputs(attributes["body"], inputs - 2, wanted)
    return [number for number in range(2, inputs) if number - 1 not in needed]


def _loop(node: Node) -> Calls:
    """As in onnxruntime, the body's condition counts even if the node has none to start with."""
    carried, body = node.present(2), node["body"]
    require(len(body.output) > len(carried), "has a body with too few outputs")
    # The trip's number and the condition are vectors if the body declares them so.
    shapes = [(1,) * len(x.type.tensor_type.shape.dim) for x in body.input[:2]]

    def arguments(number: Tensor, values: Sequence[Value], _: Sequence[Tensor]) -> list[Value]:
        return [*map(reshape, (number, constant(True)), shapes), *values]

    wanted = _loop_outputs(body, len(carried), node.wanted)
    iteration = Iteration(body, True, wanted, carried, (), arguments)
    return (yield from iterate(node, iteration, _most_trips(node)))


def _most_trips(node: Node) -> int:
    for number in filter(node.has, (0, 1)):
        require(node.input(number).size == 1, "needs one value each for 'M' and 'cond'")
    limit = reshape(node.input(0), ()) if node.has(0) else integers(LARGEST)
    limit = limit.maximum(0).minimum(LARGEST)
    most = LARGEST if limit.elements is None else limit.elements.item()
    if node.has(1):
        starts = node.initializers.folded(reshape(node.input(1), ()))
        if starts.known is None:
            limit = where(starts, limit, 0)
        elif not starts.known:
            return 0
    return node.read_back(
        limit, "the number of trips", most=most, typical=min(typical(most), TYPICAL_EXTENT)
    )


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
    if results is None:
        return None
    finals, columns = results[: len(states)], list(map(as_tensor, results[len(states) :]))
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
    return length


def _scan_along(node: Node, states: list[Tensor], scanned: list[Tensor], turns: str) -> Outputs:
    """A scan along the first axis."""
    body, directions = node["body"], _listed(node, turns, len(scanned))

    def arguments(number: Tensor, values: Sequence[Value], parts: Sequence[Tensor]) -> list[Value]:
        rows = zip(parts, directions)
        return [*values, *(gather(x, -1 - number if back else number, 0) for x, back in rows)]

    wanted = with_carried(body, node.wanted, {n: n for n in range(len(states))})
    iteration = Iteration(body, False, wanted, states, scanned, arguments)
    return iterate(node, iteration, _common_length(scanned, 0))


def _scan_batch(node: Node, states: list[Tensor], scanned: list[Tensor]) -> Outputs:
    """Opset 8 scans each item of a batch, up to its own length, and pads the outputs with zeros."""
    batch, steps = _common_length(states + scanned, 0), _common_length(scanned, 1)
    require_fixed([batch], "a batch")
    require(batch <= MOST_UNROLLED, f"has a batch of more than {MOST_UNROLLED}")
    lengths = node.required_integers(0) if node.has(0) else [steps] * batch
    require(
        0 < len(lengths) == batch, "needs a batch that is not empty, and a length for each item"
    )
    items = []
    for item, length in enumerate(lengths):
        require(0 <= length <= steps, f"has sequence_lens outside 0 to {steps}")
        starts = [gather(x, integers(item), 0) for x in states]
        parts = [narrow(gather(x, integers(item), 0), 0, 0, length) for x in scanned]
        if (results := (yield from _scan_along(node, starts, parts, "directions"))) is None:
            return None
        tensors = list(map(as_tensor, results))
        padded = [pad(x, 0, 0, steps - length) for x in tensors[len(states) :]]
        items.append(tensors[: len(states)] + padded)
    return [stack(column, 0) for column in zip(*items)]


RULES: Rules = {
    "Loop": Rule(_loop, unread=_unread_by_loop),
    "Scan": Rule(_scan, unread=_unread_by_scan),
}
