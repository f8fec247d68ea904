"""Large gradients of weights that have too few channels in a group to make good matrices."""

from typing import Any

from rocfuse.dialects.definition import Op
from rocfuse.dialects.ops.contractions import CHANNELS_INNERMOST, CONV_BACKWARD
from rocfuse.frontends.vocabulary.emission import emit
from rocfuse.frontends.vocabulary.operations import cast, narrow, pad, reduce, reshape, widened
from rocfuse.frontends.vocabulary.tensors import Tensor, apply
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.driver import rule
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.targets.architectures import VECTOR_BYTES
from rocfuse.types.extents.symbolic import symbols_in

_LEAST_SLOPES = 2**20
"""With a smaller gradient, gathering the image takes little longer than copying it."""
_MOST_GROWTH = 3


@rule(CONV_BACKWARD)
def fill_channels(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """A network's first layer gets vectors to load, from a copy of the image with more channels."""
    x, dy = map(Tensor, op.types)
    channels = x.shape[1]
    if symbols_in(channels) or op["group"] > 1 or op.perf_config is not None:
        return None
    missing = -channels % (VECTOR_BYTES // x.dtype.bytes)
    if not 0 < missing <= (_MOST_GROWTH - 1) * channels or dy.type.typical.size < _LEAST_SLOPES:
        return None
    attributes: dict[str, Any] = op.attributes | {CHANNELS_INNERMOST: True}
    dw = narrow(apply(op.name, pad(x, 1, 0, missing), dy, **attributes), 1, 0, channels)
    return emit(graph.build, dict(zip((x, dy), op.data_inputs())), [dw])[0]


@rule(CONV_BACKWARD)
def sum_each_image_apart(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """A depthwise layer has too few sums to fill the GPU, so its images become more groups."""
    x, dy = map(Tensor, op.types)
    (images, channels), groups = x.shape[:2], op["group"]
    if symbols_in(images, channels, dy.shape[1]) or op.perf_config is not None:
        return None
    is_depthwise = channels == dy.shape[1] == groups
    if not is_depthwise or images == 1 or dy.type.typical.size < _LEAST_SLOPES:
        return None
    as_one_image = (reshape(widened(y), (1, images * groups, *y.shape[2:])) for y in (x, dy))
    changes: dict[str, Any] = {"group": images * groups, CHANNELS_INNERMOST: False}
    parts = apply(op.name, *as_one_image, **op.attributes | changes)
    dw = reduce("sum", reshape(parts, (images, *op.result.shape)), [0], keep=False)
    return emit(graph.build, dict(zip((x, dy), op.data_inputs())), [cast(dw, x.dtype)])[0]
