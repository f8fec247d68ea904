"""A depthwise convolution in front of a norm over each pixel's channels, as in ConvNeXt.

A workgroup that computes all the channels of its pixels can go on to reduce them, which saves a
launch and a trip through memory.
"""

import math
from dataclasses import dataclass

from rocfuse.dialects.definition import Kind, Op
from rocfuse.elements.index import Var
from rocfuse.elements.position import Position, unflatten
from rocfuse.elements.spaces import Rows
from rocfuse.elements.terms import Dot, Fold
from rocfuse.lowering.analysis.formulas import row_formulas
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.analysis.placement import along_rows, spread_backward
from rocfuse.support.errors import Error
from rocfuse.types.extents.symbolic import symbols_in

_MOST_CHANNELS, _MOST_TAPS = 2048, 512


@dataclass(frozen=True)
class ChannelRows:
    front: KernelGraph
    """The kernel as far as the convolution, which is its one result."""
    rows: Rows


def feeds_rows(op: Op) -> bool:
    """Whether it is a depthwise convolution that a workgroup could compute whole pixels of."""
    if op.name != "hip.conv" or symbols_in(*op.types[1].shape):
        return False
    filters, *window = op.types[1].shape
    is_depthwise = 1 < op["group"] == filters <= _MOST_CHANNELS and window[0] == 1
    return is_depthwise and math.prod(window) <= _MOST_TAPS and 0 not in op.result.shape


def channel_rows_of(graph: KernelGraph) -> ChannelRows | None:
    """Give None unless each row is one pixel of the convolution, and needs no other of them."""
    conv = graph.contraction
    if conv is None or not graph.reductions or not feeds_rows(conv.op):
        return None
    (first, rows), shape = next(iter(graph.reductions.items())), conv.op.result.shape
    if rows.length != shape[1] or any(x.op.kind is Kind.WINDOW for x in graph.members):
        return None
    home = along_rows(first.op, rows, row := Var("row", rows.count))
    placement = {first.op.inputs[0]: home}
    spread_backward(graph, placement)
    image, *pixel = unflatten(row.index, (shape[0], *shape[2:]))
    wanted = Position.at(shape, (image, home.domain[1].index, *pixel))
    if conv.results[0] not in placement or not placement[conv.results[0]].coincides(wanted, ()):
        return None
    try:
        formulas, shared = row_formulas(graph)
    except Error:
        return None
    sums = [x for x in formulas.terms if isinstance(x, Dot | Fold) and x not in shared]
    if len(sums) > 1 or any(store.domain != home.domain for store in formulas.stores):
        return None
    earlier = graph.members[: graph.members.index(conv) + 1]
    return ChannelRows(KernelGraph(earlier, graph.arguments, conv.results), rows)
