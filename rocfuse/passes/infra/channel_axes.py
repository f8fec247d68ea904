"""Follows the channels of convolutions through the ops around them.

A tensor that holds such channels is best stored with them innermost, whatever views have made of
its axes. The answers affect only speed, so dynamic dimensions count at their typical values.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial

from rocfuse import mlir
from rocfuse.dialects.definition import Kind, Op, Trait
from rocfuse.dialects.graph import OpNode
from rocfuse.dialects.ops.contractions import (
    CHANNELS_INNERMOST,
    CONV_BACKWARD,
    has_channel_vectors,
)
from rocfuse.dialects.ops.views import inverse
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Shape
from rocfuse.types.extents.symbolic import possibly, typical

Axes = tuple[int, ...]
"""The axes of a tensor that its channels run along. A reshape can make them several."""
_Step = Callable[[Axes], Axes | None]
"""Takes them across an op. It gives none if they end there, and None if it cannot follow them."""
_VECTOR = 8


def wants_channels_last(op: Op, has_weights: bool) -> bool:
    """Whether it is a convolution that reads vectors of channels. Weights are packed to match."""
    if Trait.CONVOLUTION not in op.traits or not (op[CHANNELS_INNERMOST] or has_weights):
        return False
    return has_channel_vectors(op.types[0].shape[1] // op["group"], op["group"])


def order_for(shape: Shape, axes: Axes) -> tuple[int, ...] | None:
    """The order that stores these axes innermost, or None if one of them is so already."""
    longer = [axis for axis, extent in enumerate(shape) if possibly(extent > 1)]
    if set(longer).isdisjoint(axes) or longer[-1] in axes:
        return None
    return (*(axis for axis in range(len(shape)) if axis not in axes), *axes)


def channel_axes(
    nodes: Iterable[OpNode],
    is_weight: Callable[[ir.Value], bool],
    fixed: Container[ir.Value],
    aliases: Iterable[tuple[ir.Value, ir.Value]] = (),
) -> dict[ir.Value, Axes]:
    """The values that should be channels-last. Those in `fixed` cannot change their layout.

    What convolutions read is, with all that is tied to it. What they write is too, unless that
    would put it at odds with another op or a fixed value. `aliases` are two names for one tensor.
    """
    ties, reads, writes = _Ties(), [], []
    for a, b in aliases:
        ties.add(a, b, _unchanged, _unchanged)
    for node in nodes:
        if (op := node.op) is None:
            continue
        ties.add_op(op, node.results[0])
        if Trait.CONVOLUTION in op.traits:
            if is_wanted := wants_channels_last(op, is_weight(op.inputs[1])):
                reads += op.inputs[: 2 if op.name == CONV_BACKWARD else 1]
            else:
                ties.block(op.inputs[0])
            if (is_wanted or op["group"] == 1) and _writes_vectors(op):
                writes.append(node.results[0])
    found, _ = ties.spread(reads, {})
    refused: set[ir.Value] = set()
    for value in (x for x in writes if x not in found and x not in refused):
        more, is_blocked = ties.spread([value], found)
        if is_blocked or any(x in fixed and _moves(x, axes) for x, axes in more.items()):
            refused.update(more)
        else:
            found |= more
    return found


def _writes_vectors(conv: Op) -> bool:
    per_group = conv.result.shape[1] // conv["group"]
    return conv.name != CONV_BACKWARD and has_channel_vectors(per_group, conv["group"])


def _moves(value: ir.Value, axes: Axes) -> bool:
    return order_for(mlir.type_of(value).shape, axes) is not None


class _Ties:
    """The pairs of values that one op reads and writes side by side."""

    def __init__(self) -> None:
        self.steps: dict[ir.Value, list[tuple[ir.Value, _Step]]] = defaultdict(list)

    def add(self, a: ir.Value, b: ir.Value, forward: _Step, backward: _Step) -> None:
        self.steps[a].append((b, forward))
        self.steps[b].append((a, backward))

    def block(self, value: ir.Value) -> None:
        """Note that an op takes `value` in the order of its axes."""
        self.steps[value].append((value, lambda _: None))

    def add_op(self, op: Op, result: ir.Value) -> None:
        if op.kind is Kind.CONTRACTION:  # which loads vectors along either axis of a matrix
            return
        inputs, after = op.data_inputs(), op.result.shape
        is_gather = op.name == "hip.gather"
        for x in inputs[:1] if is_gather else inputs:
            before = mlir.type_of(x).shape
            if op.definition.is_reshape:
                step = _reshaped
            elif op.kind is Kind.POINTWISE or op.name == "hip.expand":
                step = _broadcast
            elif (
                op.kind in (Kind.WINDOW, Kind.REDUCTION)
                or Trait.KEEPS_AXES in op.traits
                or is_gather
            ):
                step = _kept
            elif op.name == "hip.transpose":
                forward, backward = (partial(_moved, p) for p in (inverse(op["perm"]), op["perm"]))
                self.add(x, result, forward, backward)
                continue
            else:
                self.block(x)
                continue
            self.add(x, result, partial(step, before, after), partial(step, after, before))

    def spread(
        self, images: Iterable[ir.Value], settled: Mapping[ir.Value, Axes]
    ) -> tuple[dict[ir.Value, Axes], bool]:
        """Go outward from `images`, nearest first. Also say whether an op could not follow."""
        found: dict[ir.Value, Axes] = dict.fromkeys(images, (1,))
        pending, is_blocked = deque(found), False
        while pending:
            value = pending.popleft()
            for other, step in self.steps[value]:
                axes = step(found[value])
                is_blocked |= axes is None and _moves(value, found[value])
                if axes and other not in found and other not in settled:
                    found[other] = axes
                    pending.append(other)
        return found, is_blocked


def _unchanged(axes: Axes) -> Axes:
    return axes


def _moved(places: Axes, axes: Axes) -> Axes:
    return tuple(places[axis] for axis in axes)


def _broadcast(old: Shape, new: Shape, axes: Axes) -> Axes:
    shift = len(new) - len(old)
    return _resized(old, new, axes, tuple(axis + shift for axis in axes if axis + shift >= 0))


def _kept(old: Shape, new: Shape, axes: Axes) -> Axes:
    """Where the rank changes, as in a gather, only the leading axes are known to stay."""
    count = max(axes) + 1
    return (
        _resized(old, new, axes, axes) if len(old) == len(new) or old[:count] == new[:count] else ()
    )


def _resized(old: Shape, new: Shape, before: Axes, after: Axes) -> Axes:
    """A bias or a row's statistic suits any layout, so it ties nothing to the tensors beside it."""
    matters = old == new or (order_for(old, before) and order_for(new, after))
    return after if matters else ()


def _reshaped(old: Shape, new: Shape, axes: Axes) -> Axes | None:
    """The channels are lost in an axis that runs over something else faster than over them."""
    if typical(old[axes[-1]]) >= _VECTOR:  # it matters little where the coarser ones then go
        axes = axes[-1:]
    spans = _spans(old)
    channels = [spans[axis] for axis in axes if axis in spans]
    shared = {
        axis: span.start
        for axis, span in _spans(new).items()
        if any(span.start < other.stop and other.start < span.stop for other in channels)
    }
    is_whole = all(any(stride in span for span in channels) for stride in shared.values())
    return tuple(shared) if is_whole else None


def _spans(shape: Shape) -> dict[int, range]:
    """For each axis of several elements, the distances in memory from its stride to the next's."""
    sizes = [typical(extent) for extent in shape]
    spans = (range(math.prod(sizes[n + 1 :]), math.prod(sizes[n:])) for n in range(len(sizes)))
    return {axis: span for axis, span in enumerate(spans) if span}
