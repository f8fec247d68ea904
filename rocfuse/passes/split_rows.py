"""Splits reductions with few, long rows in two, since one workgroup reduces one row."""

import math
from dataclasses import dataclass, replace

from rocfuse import mlir
from rocfuse.dialects.definition import Op, Trait
from rocfuse.dialects.ops.reductions import INNERMOST
from rocfuse.dialects.ops.views import inverse
from rocfuse.elements.spaces import Rows
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.analysis.kernel_graph import shared_rows
from rocfuse.mlir import ir
from rocfuse.passes.infra.base import DEFAULT_ARCH
from rocfuse.passes.infra.channel_axes import Axes, channel_axes, order_for
from rocfuse.passes.rewrites import extremes
from rocfuse.passes.rewrites.graph import GraphPass, RewriteGraph
from rocfuse.passes.rewrites.matching import uncast
from rocfuse.passes.rewrites.replay import packable
from rocfuse.passes.rewrites.stages import EXPANSIONS, Split, Stages, with_channels_last
from rocfuse.targets.products import typical_gpu
from rocfuse.types.extents.symbolic import possibly, surely, symbols_in, typical

# Rows that run along memory: a workgroup takes one.
WORKGROUPS_PER_UNIT = 8
LONG_ROW = 32 * 1024
FEW_ROWS_PER_UNIT = 2
SHORTEST_PART = 4096
LONGEST_SCALED_ROW = 64 * 1024
"""One workgroup takes a row this long if it then scales the row, which saves another launch."""

# Rows that run across memory, as columns do: a workgroup takes several neighbours.
COLUMNS_PER_WORKGROUP = 128
COLUMN_WORKGROUPS_PER_UNIT = 2
LARGE_TENSOR_BYTES = 4 * 2**20
SHORTEST_COLUMN_PART = 16

# The channels of an image, which may lie either way round.
FEWEST_CHANNELS = 16
LONG_CHANNEL = 4096
LONG_NORMED_CHANNEL = 1024
LONG_GROUP = 12 * 1024
"""A norm of channels-last rows is one launch up to these lengths."""
MOST_PIXELS = 256
"""A workgroup keeps a part this long in its registers, between its mean and its variance."""


@dataclass(frozen=True)
class SplitRows(GraphPass):
    """Reduce few, long rows in two stages, so that the first fills the GPU."""

    name = "split-rows"

    arch: str = DEFAULT_ARCH

    def rewrite_graph(self, graph: RewriteGraph) -> None:
        units = typical_gpu(self.arch).compute_units
        _note_layouts(graph)
        changed, whole = False, set(packable(graph.nodes()))  # the host reduces weights itself
        for scaling in extremes.scalings(graph):
            size = mlir.type_of(scaling.x).size
            if typical(size) <= LONG_ROW:
                continue
            if scaling.follows_rows or possibly(size > LONGEST_SCALED_ROW):
                extremes.in_two_kernels(graph, scaling)
                changed = True
            whole.update(scaling.extremes)
        for node in (node for node in graph.nodes() if node not in whole):
            if not (node.name in EXPANSIONS and (op := node.op) and op.definition.rows):
                continue
            rows = op.definition.rows(op)
            if (split := _split_of(op, rows, units)) is None:
                continue
            stages = Stages(graph.build, rows, split)
            if possibly(stages.parts > 1):
                with graph.before(node):
                    values = EXPANSIONS[op.name](stages, op)
                for result, value in zip(node.results, values):
                    graph.replace(result, value)
                changed = True
        if changed:
            graph.remove_dead_code()
            _note_layouts(graph)


def _note_layouts(graph: RewriteGraph) -> None:
    """Tell each reduction how its input will lie in memory, so that it sums in that order."""
    reductions = [(node, node.op) for node in graph.nodes() if node.op and shared_rows(node.op)]
    channels = _channels_in(graph) if reductions else {}
    for node, op in reductions:
        axes = _as_passed(graph, op.inputs[0])
        axes = channels.get(op.inputs[0], ()) if axes is None else axes
        if order_for(op.types[0].shape, axes) and op.perf_config is None:
            node.operation.attributes[INNERMOST] = mlir.i64(axes[-1])
            node.forget_view()


def _channels_in(graph: RewriteGraph) -> dict[ir.Value, Axes]:
    """Foresee what `--assign-layouts` will find, once the ops are in kernels."""
    nodes, fixed = graph.nodes(), set(graph.block.arguments)
    if not any(x.op and Trait.CONVOLUTION in x.op.traits for x in nodes):
        return {}
    for node in (x for x in nodes if not (x.op or x.is_constant or x.is_empty)):
        fixed.update(node.operation.operands, node.results)
    return channel_axes(nodes, graph.is_static, fixed)


def _as_passed(graph: RewriteGraph, x: ir.Value) -> Axes | None:
    """The innermost axis of an argument, or of a transposed one, which no pass can change."""
    x, perm = uncast(graph, x), tuple(range(mlir.type_of(x).rank))
    if turn := graph.producer(x, "hip.transpose"):
        x, perm = uncast(graph, turn.inputs[0]), tuple(turn["perm"])
    return inverse(perm)[-1:] if isinstance(x, ir.BlockArgument) else None


def _split_of(op: Op, rows: Rows, units: int) -> Split | None:
    """Choose from the op alone, for a GPU of `units` compute units, as a split changes the bits."""
    if rows.count == 0 or surely(rows.length <= 1):
        return None
    if op.name == "hip.group_norm" and (op["channels_last"] or rows.innermost > 0):
        return _split_of_groups(op, rows, units)
    if _has_long_channels(op, rows, units):
        return Split(_parts_of_channels(op, with_channels_last(rows), units), channels_last=True)
    usual = replace(rows.typical, innermost=-1)
    if usual.run_along_memory:
        is_idle = usual.length > LONG_ROW and usual.count < FEW_ROWS_PER_UNIT * units
        parts = min(
            ceil_div(WORKGROUPS_PER_UNIT * units, usual.count), usual.length // SHORTEST_PART
        )
    else:
        is_idle = usual.count * usual.length * usual.dtype.bytes > LARGE_TENSOR_BYTES
        parts = _parts_of_columns(usual, units)
    return Split(parts) if is_idle and parts > 1 else None


def _split_of_groups(op: Op, rows: Rows, units: int) -> Split | None:
    """A channels-last group is a few elements of each pixel, so a stage takes whole pixels."""
    images, pixels = with_channels_last(rows).shape[:2]
    longest = LONG_NORMED_CHANNEL if rows.length == pixels else LONG_GROUP
    if not possibly(rows.length > longest):
        return None
    channels = op.types[1].shape[0]
    columns = Rows((images, pixels, channels), (1,), rows.dtype)
    return Split(_parts_of_channels(op, columns, units), channels_last=True)


def _parts_of_channels(op: Op, columns: Rows, units: int) -> int:
    fewest = ceil_div(columns.typical.length, MOST_PIXELS) if Trait.NORM in op.traits else 1
    return max(_parts_of_columns(columns.typical, units), fewest)


def _parts_of_columns(rows: Rows, units: int) -> int:
    workgroups = ceil_div(rows.count, COLUMNS_PER_WORKGROUP)
    # The second stage has as few workgroups as the whole had, so it must stay short.
    most = min(rows.length // SHORTEST_COLUMN_PART, 2 * math.isqrt(rows.length))
    return max(1, min(ceil_div(COLUMN_WORKGROUPS_PER_UNIT * units, workgroups), most))


def _has_long_channels(op: Op, rows: Rows, units: int) -> bool:
    """Whether the rows are an image's channels, and too long for one workgroup to take several.

    Convolutions want their images channels-last, where a workgroup must take several channels to
    use whole cache lines. Such a first stage is coalesced with channels first, too.
    """
    is_last = rows.innermost == 1
    if rows.kept not in ((0, 1), (1,)) or rows.innermost > 1:
        return False
    if typical(rows.shape[1]) < FEWEST_CHANNELS and not is_last:
        return False
    usual, is_open = rows.typical, bool(symbols_in(rows.length))
    if rows.kept == (1,):  # the statistics of a batch of images, and the gradient of a bias
        is_total = op.name in ("hip.reduce_sum", "hip.reduce_mean") and len(rows.shape) >= 4
        return is_total and usual.length > LONG_CHANNEL
    is_few = usual.count < WORKGROUPS_PER_UNIT * units
    if op.name == "hip.global_pool" or (is_last and op.name.startswith("hip.reduce_")):
        return is_few and usual.length > LONG_CHANNEL
    # Exporters spell an instance norm out, and it is then found as a layer norm.
    is_spelled_out = op.name == "hip.layer_norm" and op.types[1].size == 1
    if op.name != "hip.instance_norm" and not is_spelled_out:
        return False
    # An open length is one of time or space, which a run may make far longer than is typical.
    longest = LONG_NORMED_CHANNEL if is_last else LONG_CHANNEL
    return possibly(rows.length > longest) and (is_open or is_few)
