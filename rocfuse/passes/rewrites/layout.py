"""Exact rewrites of the ops that only move elements."""

import itertools
import math

import numpy as np

from rocfuse import mlir
from rocfuse.dialects import table
from rocfuse.dialects.definition import Kind, Op
from rocfuse.dialects.graph import RESHAPES, fixed_contents, has_one_use
from rocfuse.dialects.ops.contractions import has_channel_vectors
from rocfuse.dialects.ops.views import pad_widths, slice_box
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.driver import rule
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.passes.rewrites.matching import keeps_matrices, last_two_swapped
from rocfuse.passes.rewrites.replay import pads_with_zeros
from rocfuse.types.extents.symbolic import possibly, symbols_in


@rule(*RESHAPES)
def compose_reshapes(graph: RewriteGraph, op: Op) -> ir.Value | None:
    if inner := graph.producer(op.inputs[0], *RESHAPES):
        return graph.build.reshape(inner.inputs[0], op.result.shape)
    return op.inputs[0] if op.types[0] == op.result else None


@rule("hip.transpose")
def compose_transposes(graph: RewriteGraph, op: Op) -> ir.Value | None:
    if inner := graph.producer(op.inputs[0], "hip.transpose"):
        return graph.build.transpose(inner.inputs[0], [inner["perm"][n] for n in op["perm"]])
    return None


@rule("hip.transpose")
def compose_transposes_across_reshape(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """PyTorch's exporter merges the batch axes to transpose a matrix, and then splits them."""
    reshape = graph.producer(op.inputs[0], *RESHAPES)
    if (
        reshape is None
        or not keeps_matrices(reshape)
        or op["perm"] != last_two_swapped(op.result.rank)
    ):
        return None
    if not graph.producer(reshape.inputs[0], "hip.transpose"):
        return None
    swapped = graph.build.transpose(reshape.inputs[0], last_two_swapped(reshape.types[0].rank))
    return graph.build.reshape(swapped, op.result.shape)


@rule("hip.transpose")
def transpose_of_unit_axes(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """If the longer axes keep their order, no element moves."""
    longer = [axis for axis in op["perm"] if possibly(op.types[0].shape[axis] != 1)]
    return graph.build.reshape(op.inputs[0], op.result.shape) if longer == sorted(longer) else None


@rule("hip.expand", "hip.tile")
def repeat_once(graph: RewriteGraph, op: Op) -> ir.Value | None:
    if op.types[0].size == op.result.size and possibly(op.result.size != 0):
        return graph.build.reshape(op.inputs[0], op.result.shape)
    return None


@rule("hip.expand")
def compose_expands(graph: RewriteGraph, op: Op) -> ir.Value | None:
    inner = graph.producer(op.inputs[0], "hip.expand")
    return inner and graph.build.expand(inner.inputs[0], op.result.shape)


@rule("hip.slice", "tensor.extract_slice")
def slice_of_everything(graph: RewriteGraph, op: Op) -> ir.Value | None:
    box = slice_box(op)
    if box.sizes == op.types[0].shape and all(start == 0 for start in box.starts):
        return graph.build.reshape(op.inputs[0], op.result.shape)
    return None


@rule("hip.pad")
def pad_by_nothing(_: RewriteGraph, op: Op) -> ir.Value | None:
    before, after = pad_widths(op)
    return op.inputs[0] if all(width == 0 for width in before + after) else None


@rule("tensor.concat")
def concat_without_empty_parts(graph: RewriteGraph, op: Op) -> ir.Value | None:
    parts = [x for x, tensor in zip(op.inputs, op.types) if possibly(tensor.size != 0)]
    if len(parts) == 1 or 1 < len(parts) < len(op.inputs):
        return graph.build.concat(parts, op["dim"])
    return None


@rule("hip.gather")
def gather_of_a_range(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """Make it a slice, which needs no index loads and can be packed if its source is a weight."""
    indices = fixed_contents(op.inputs[1])
    axis = op["axis"] % op.types[0].rank
    extent = op.types[0].shape[axis]
    if indices is None or op.result.size == 0:
        return None
    first = int(indices.flat[0])
    start = first + extent if first < 0 else first
    if possibly(start < 0) or possibly(start + indices.size > extent):
        return None
    if not np.array_equal(indices.reshape(-1), np.arange(first, first + indices.size)):
        return None
    part = graph.build.slice(op.inputs[0], axis, start, start + indices.size)
    return graph.build.reshape(part, op.result.shape)


@rule("hip.conv")
def pad_into_conv(graph: RewriteGraph, op: Op) -> ir.Value | None:
    pad = graph.producer(op.inputs[0], "hip.pad")
    if pad is None or not pads_with_zeros(pad) or pad.types[0].size == 0:
        return None
    before, after = pad_widths(pad)
    if any(before[:2] + after[:2]) or possibly(math.prod(pad.types[0].shape[2:]) < 1):
        return None
    pads = tuple(map(sum, zip(op["pads"], before[2:] + after[2:])))
    return graph.rebuilt(op, [pad.inputs[0], *op.inputs[1:]], pads=pads)


@rule(*RESHAPES)
def filters_in_pixel_order(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """Reorder the filters ahead of a pixel shuffle, so that it moves whole vectors of channels."""
    shuffled = op.data_inputs()[0]
    shuffle = graph.producer(shuffled, "hip.transpose")
    split = shuffle and graph.producer(shuffle.inputs[0], *RESHAPES)
    if shuffle is None or split is None:
        return None
    source, activations = _before_activations(graph, split.inputs[0])
    if (conv := graph.producer(source, "hip.conv")) is None or conv["group"] != 1:
        return None
    (images, filters, *pixels), shape = conv.result.shape, split.result.shape
    count = len(pixels)
    pairs = [(2 + count + n, 2 + n) for n in range(count)]
    if tuple(shuffle["perm"]) != (0, 1, *itertools.chain(*pairs)) or symbols_in(filters):
        return None
    channels, *block = shape[1 : 2 + count]
    merged = (images, channels, *(n * times for n, times in zip(pixels, block)))
    if (shape, op.result.shape) != ((images, channels, *block, *pixels), merged):
        return None
    parameters = conv.data_inputs()[1:]
    is_private = all(has_one_use(x.inputs[0]) for x in (op, shuffle, split))
    if not (is_private and has_channel_vectors(channels, 1) and 0 < channels < filters):
        return None
    if not all(map(graph.is_static, parameters)):
        return None
    build = graph.build

    def reordered(x: ir.Value) -> ir.Value:
        whole = mlir.type_of(x).shape
        parts = build.reshape(x, (channels, filters // channels, math.prod(whole[1:])))
        return build.reshape(build.transpose(parts, (1, 0, 2)), whole)

    # Each op keeps its location, by which a saved plan finds it.
    with source.owner.location:
        y = graph.rebuilt(conv, [conv.inputs[0], *(x and reordered(x) for x in conv.inputs[1:])])
    for old, value in itertools.pairwise([source, *activations]):
        step = table.view(value.owner.operation)
        with value.owner.location:
            y = graph.rebuilt(
                step, [y if x == old else x for x in step.data_inputs()], result=step.result
            )
    order = (0, 1 + count, *itertools.chain(*((pixel, place - 1) for pixel, place in pairs)))
    with shuffled.owner.location:
        y = build.transpose(build.reshape(y, (images, *block, channels, *pixels)), order)
    return build.reshape(y, merged)


def _before_activations(graph: RewriteGraph, value: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
    """Go back through the ops that treat all elements alike, and list their results in order."""
    steps: list[ir.Value] = []
    while (op := graph.definition(value)) and op.kind is Kind.POINTWISE:
        large = [x for x in op.data_inputs() if possibly(mlir.type_of(x).size != 1)]
        if len(large) != 1 or mlir.type_of(large[0]).shape != op.result.shape:
            break
        if not has_one_use(large[0]) or len(op.data_inputs()) != len(op.inputs):
            break
        value, steps = large[0], [value, *steps]
    return value, steps
