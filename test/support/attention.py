"""Attention graphs, and the configs that large problems get."""

from support.graphs import graph

from rocfuse.dialects.ops.attention import NAME
from rocfuse.elements.spaces import MatmulShape, Scores
from rocfuse.lowering.families.attention.defaults import attention_config
from rocfuse.targets.architectures import architecture
from rocfuse.types.datatypes import DType

OWN = "attention:v1:"


def attention(queries=70, keys=150, size=32, dtype="f16", heads=2, mask=(), **attributes):
    shapes = [f"1x{heads}x{length}x{size}x{dtype}" for length in (queries, keys, keys)]
    attributes.setdefault("scale", 2 * size**-0.5)
    return graph(lambda b, *inputs: b.op(NAME, *inputs, **attributes), *shapes, *mask)


def large_default(arch, size, dtype):
    """That of 32 heads of 4,096 tokens, which are too many to simulate."""
    product = MatmulShape(32, 4096, size, 4096, DType(dtype), None, Scores(4096, size, True))
    return attention_config(product, architecture(arch), may_split=True)
