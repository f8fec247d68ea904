"""The gradient of a network's first weights gets vectors to load, from a copy of the image."""

from typing import Any

from rocfuse.dialects.definition import Op
from rocfuse.dialects.ops.contractions import CHANNELS_INNERMOST, CONV_BACKWARD
from rocfuse.frontends.vocabulary.emission import emit
from rocfuse.frontends.vocabulary.operations import narrow, pad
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
    """Add channels of zeros up to a whole vector, and drop their part of the result."""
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
