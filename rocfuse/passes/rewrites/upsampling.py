"""A convolution after a nearest upsample runs on the small image, with fewer taps.

Taps that fall on copies of one pixel can share a product, by the sum of their weights. That is a
transposed convolution: after doubling, each result of a 3x3 filter takes 4 products and not 9.
"""

import math
from functools import reduce

from rocfuse import mlir
from rocfuse.dialects.definition import Op
from rocfuse.dialects.graph import RESHAPES
from rocfuse.dialects.ops import sliding
from rocfuse.frontends.vocabulary.emission import emit
from rocfuse.frontends.vocabulary.operations import flip, pad, transpose
from rocfuse.frontends.vocabulary.tensors import Tensor
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.driver import rule
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.passes.rewrites.matching import aligned
from rocfuse.passes.rewrites.replay import LARGEST_GROWTH
from rocfuse.types.datatypes import Shape
from rocfuse.types.extents.symbolic import possibly, symbols_in, typical

LEAST_PIXELS = 1024
"""With fewer, reading the larger filters costs what the products save."""


@rule("hip.conv")
def upsample_into_conv(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """16-bit weights are left alone, since their sums would be rounded or overflow."""
    is_plain = op["group"] == 1 and {*op["strides"], *op["dilations"]} == {1}
    if not is_plain or op.result.dtype.is_narrow_float or op.perf_config is not None:
        return None
    if not graph.is_constant(op.inputs[1]) or op.types[1].size == 0 or _is_normalised(graph, op):
        return None
    (x, shape, factors), axes = _unrepeated(graph, op.inputs[0]), sliding.slides(op)
    window = tuple(axis.taps + factor - 1 for axis, factor in zip(axes, factors))
    taps, phase_taps = math.prod(op["kernel_shape"]), (-(-n // s) for n, s in zip(window, factors))
    is_large = typical(op.result.size // op.result.shape[1]) >= LEAST_PIXELS
    if not (
        is_large and math.prod(phase_taps) < taps and math.prod(window) <= LARGEST_GROWTH * taps
    ):
        return None
    pads = tuple(axis.taps - 1 - width for axis, width in zip(axes * 2, op["pads"]))
    if min(pads) < 0 or any(possibly(extent < 1) for extent in shape[2:]):
        return None
    given = Tensor(op.types[1])
    [filters] = emit(graph.build, {given: op.inputs[1]}, [_summed(given, factors)])
    return graph.build.op(
        "hip.conv_transpose",
        *(graph.build.reshape(x, shape), filters, *op.data_inputs()[2:]),
        kernel_shape=window,
        strides=tuple(factors),
        pads=pads,
        dilations=op["dilations"],
        output_padding=(0,) * len(axes),
        group=1,
    )


def _is_normalised(graph: RewriteGraph, op: Op) -> bool:
    """Only a plain convolution takes in a batch norm, which keeps its sums in range if narrowed."""
    results = (y for conv in graph.users(op.inputs[1]) for y in conv.results)
    return op.has(3) or any(x.name == "hip.batch_norm" for y in results for x in graph.users(y))


def _unrepeated(graph: RewriteGraph, x: ir.Value) -> tuple[ir.Value, Shape, list[int]]:
    """Find the elements and shape of an image before its pixels were repeated, and how often."""
    shape = mlir.type_of(x).shape
    factors = [1] * (len(shape) - 2)
    while view := graph.producer(x, "hip.expand", *RESHAPES):
        found = _repeats(view, shape) if view.name == "hip.expand" else {}
        if found is None:
            break
        x, shape = view.inputs[0], tuple(n // found.get(a, 1) for a, n in enumerate(shape))
        factors = [factor * found.get(axis, 1) for axis, factor in enumerate(factors, 2)]
    return x, shape, factors


def _repeats(expand: Op, image: Shape) -> dict[int, int] | None:
    """The factor of each spatial axis, if the broadcast only repeats the pixels of `image`."""
    wide, found = expand.result.shape, dict[int, int]()
    for number, (old, new) in enumerate(zip(aligned(expand.types[0].shape, len(wide)), wide)):
        if old == new:
            continue
        if symbols_in(old, new) or new == 0:
            return None
        inner = math.prod(wide[number + 1 :])
        along = (a for a in range(2, len(image)) if math.prod(image[a + 1 :]) == inner)
        if (axis := next((a for a in along if image[a] % new == 0), None)) is None:
            return None
        found[axis] = new
    return found


def _summed(filters: Tensor, factors: list[int]) -> Tensor:
    """Each copy of a pixel meets the filter once, a tap further along than the copy before."""
    for axis, factor in enumerate(factors, 2):
        turned = flip(filters, axis)
        filters = reduce(
            Tensor.__add__, (pad(turned, axis, n, factor - 1 - n) for n in range(factor))
        )
    return transpose(filters, (1, 0, *range(2, filters.rank)))
