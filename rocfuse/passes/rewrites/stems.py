"""A strided convolution of a few 8-bit channels, as a network's first is, gets vectors to load.

Each block of pixels between two strides becomes the channels of one pixel, and the filters follow.
The channels are then filled up to one vector. What is added to the filters is zero, so the sums
stay the same, and the image is no longer gathered byte by byte.
"""

import math
from collections.abc import Sequence

from rocfuse.dialects.definition import Op
from rocfuse.dialects.ops import sliding
from rocfuse.dialects.ops.contractions import QUANTIZED_CONV
from rocfuse.frontends.vocabulary.emission import emit
from rocfuse.frontends.vocabulary.operations import pad, reshape, transpose
from rocfuse.frontends.vocabulary.tensors import Tensor
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.driver import rule
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.targets.architectures import VECTOR_BYTES
from rocfuse.types.datatypes import BYTES
from rocfuse.types.extents.symbolic import symbols_in

LEAST_SUMS = 2**21
"""With fewer, the gather takes little longer than the launch that the new image may need."""


@rule(QUANTIZED_CONV)
def space_to_depth(graph: RewriteGraph, op: Op) -> ir.Value | None:
    (x, w), strides = map(Tensor, op.types[:2]), op["strides"]
    if x.dtype not in BYTES or symbols_in(*x.shape[1:], *w.shape) or op.perf_config is not None:
        return None
    axes, channels = sliding.slides(op), x.shape[1] * math.prod(strides)
    is_plain = op["group"] == 1 and not any(s.dilation > 1 or s.extent % s.stride for s in axes)
    pays = x.shape[1] < VECTOR_BYTES // 4 and channels in range(VECTOR_BYTES // 2, VECTOR_BYTES)
    if not (is_plain and pays and op.result.typical.size >= LEAST_SUMS):
        return None
    filters, leads, trails = w, [], []
    for number, axis in enumerate(axes, 2):
        early = -axis.lead % axis.stride
        filters = pad(filters, number, early, -(early + axis.taps) % axis.stride)
        reach = (axis.steps() - 1) * axis.stride + filters.shape[number]
        leads.append((axis.lead + early) // axis.stride)
        trails.append((reach - axis.extent) // axis.stride - leads[-1])
    if min(trails) < 0 or not graph.is_static(op.inputs[1]):
        return None
    image, filters = _folded(x, strides), _folded(filters, strides)
    operands = emit(graph.build, dict(zip((x, w), op.data_inputs())), [image, filters])
    window = {"kernel_shape": filters.shape[2:], "pads": (*leads, *trails)}
    return graph.rebuilt(op, [*operands, *op.inputs[2:]], strides=(1,) * len(axes), **window)


def _folded(x: Tensor, strides: Sequence[int]) -> Tensor:
    count, channels, *extents = x.shape
    blocks = [extent // stride for extent, stride in zip(extents, strides)]
    x = reshape(x, (count, channels, *(n for pair in zip(blocks, strides) for n in pair)))
    x = transpose(x, (0, *range(3, x.rank, 2), 1, *range(2, x.rank, 2)))
    x = reshape(x, (count, channels * math.prod(strides), *blocks))
    return pad(x, 1, 0, VECTOR_BYTES - x.shape[1])
