"""A wide convolution whose channels make no whole vectors gets a few more, of zeros.

Models have such channels where they append a pitch or a coordinate to their features. Without
vectors, every tile of filters would gather the image element by element.
"""

from rocfuse.dialects.definition import Op
from rocfuse.dialects.ops.contractions import has_channel_vectors
from rocfuse.frontends.vocabulary.emission import emit
from rocfuse.frontends.vocabulary.operations import pad
from rocfuse.frontends.vocabulary.tensors import Tensor
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.driver import rule
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.types.extents.symbolic import symbols_in

VECTOR = 8
"""This fills a vector even if the model is narrowed to 16 bits later."""
FEWEST_CHANNELS = 64
"""This many are needed on either side, so that the zeros add little and the copy is read often."""
LEAST_PRODUCTS = 2**25
"""With fewer, the gather takes little longer than the launch that the new image may need."""


@rule("hip.conv")
def fill_channel_vectors(graph: RewriteGraph, op: Op) -> ir.Value | None:
    if op["group"] != 1 or symbols_in(*op.types[1].shape) or op.perf_config is not None:
        return None
    filters, channels = op.types[1].shape[:2]
    if has_channel_vectors(channels, 1) or min(filters, channels) < FEWEST_CHANNELS:
        return None
    pixels = op.result.typical.size // filters
    if pixels * op.types[1].size < LEAST_PRODUCTS or not graph.is_static(op.inputs[1]):
        return None
    given = dict(zip(map(Tensor, op.types[:2]), op.data_inputs()))
    operands = emit(graph.build, given, [pad(x, 1, 0, -channels % VECTOR) for x in given])
    return graph.rebuilt(op, [*operands, *op.inputs[2:]])
