"""Takes into attention what was done to its queries, keys and values: scales, repeats and casts."""

import math
from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects.definition import Op
from rocfuse.dialects.graph import RESHAPES, has_one_use
from rocfuse.dialects.ops.attention import NAME
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.driver import rule
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.passes.rewrites.matching import LONGEST_IDIOM, aligned, scaling, unwidened
from rocfuse.types.datatypes import DType, Shape
from rocfuse.types.extents.symbolic import possibly, surely

_ORDINARY_SCALE = 2.0**20
"""A factor beyond this, or its reciprocal, may be what keeps the product within range."""


@dataclass(frozen=True)
class Viewed:
    """A value, as views of another that may also have been widened to f32."""

    source: ir.Value
    views: tuple[Op, ...]
    is_private: bool
    """Whether the source and each view have one use."""

    @staticmethod
    def of(graph: RewriteGraph, value: ir.Value) -> "Viewed":
        views: tuple[Op, ...] = ()
        is_private = has_one_use(value)
        for _ in range(2 * LONGEST_IDIOM):
            if view := graph.producer(value, *RESHAPES, "hip.transpose", "hip.expand"):
                views, value = (view, *views), view.inputs[0]
            else:
                value = unwidened(graph, value)
            is_private &= has_one_use(value)
        return Viewed(value, views, is_private)

    def over(self, graph: RewriteGraph, x: ir.Value) -> ir.Value:
        """Apply the same views to `x`."""
        for view in self.views:
            if view.name == "hip.transpose":
                x = graph.build.transpose(x, view["perm"])
            elif view.name == "hip.expand":
                x = graph.build.expand(x, view.result.shape)
            else:
                x = graph.build.reshape(x, view.result.shape)
        return x


@rule(NAME)
def scale_into_attention(graph: RewriteGraph, op: Op) -> ir.Value | None:
    for number in (0, 1):
        viewed = Viewed.of(graph, op.inputs[number])
        producer = graph.definition(viewed.source) if viewed.is_private else None
        if producer is None or (found := scaling(graph, producer)) is None:
            continue
        x, factor = found
        if all(1 / _ORDINARY_SCALE <= abs(n) <= _ORDINARY_SCALE for n in (factor, op["scale"])):
            inputs = list(op.inputs)
            inputs[number] = graph.build.cast(viewed.over(graph, x), op.result.dtype)
            return graph.rebuilt(op, inputs, scale=op["scale"] * factor)
    return None


@dataclass(frozen=True)
class _Repeat:
    """Keys or values in which each head comes several times in a row."""

    expand: Op
    expanded_axis: int
    shape: Shape
    """What the expand's result is reshaped to, but with each head once."""
    perm: tuple[int, ...]
    """How that is then transposed."""

    @property
    def times(self) -> int:
        return self.expand.result.shape[self.expanded_axis]

    def undone(self, graph: RewriteGraph) -> ir.Value:
        extents = list(self.expand.result.shape)
        extents[self.expanded_axis] = 1
        once = graph.build.expand(self.expand.inputs[0], extents)
        return graph.build.transpose(graph.build.reshape(once, self.shape), self.perm)


def _repeat(graph: RewriteGraph, value: ir.Value) -> _Repeat | None:
    transpose = graph.producer(value, "hip.transpose")
    value, perm = (transpose.inputs[0], transpose["perm"]) if transpose else (value, (0, 1, 2, 3))
    axis = perm[1]
    shape, reshape = mlir.type_of(value).shape, graph.producer(value, *RESHAPES)
    expand = graph.producer(reshape.inputs[0] if reshape else value, "hip.expand")
    if expand is None or expand.result.size == 0:
        return None
    extents = expand.result.shape
    for n, (before, times) in enumerate(zip(aligned(expand.types[0].shape, len(extents)), extents)):
        is_innermost_of_heads = math.prod(extents[n + 1 :]) == math.prod(shape[axis + 1 :])
        if surely(before < times) and is_innermost_of_heads and shape[axis] % times == 0:
            fewer = (*shape[:axis], shape[axis] // times, *shape[axis + 1 :])
            return _Repeat(expand, n, fewer, perm)
    return None


@rule(NAME)
def grouped_heads(graph: RewriteGraph, op: Op) -> ir.Value | None:
    k, v = (_repeat(graph, x) for x in op.inputs[1:3])
    if k is None or v is None or possibly(k.times != v.times):
        return None
    return graph.rebuilt(op, [op.inputs[0], k.undone(graph), v.undone(graph), *op.inputs[3:]])


@rule("hip.cast")
def casts_into_attention(graph: RewriteGraph, cast: Op) -> ir.Value | None:
    """Attention's scores and sums are f32 whatever its type, so casts around it add little."""
    dtype = cast.result.dtype
    if not dtype.is_narrow_float or cast.types[0].dtype is not DType.F32:
        return None
    result = Viewed.of(graph, cast.inputs[0])
    op = graph.producer(result.source, NAME)
    if op is None or op.result.dtype is not DType.F32 or not result.is_private:
        return None
    operands = [Viewed.of(graph, x) for x in op.inputs[:3]]
    if any(mlir.type_of(viewed.source).dtype is not dtype for viewed in operands):
        return None
    inputs = [viewed.over(graph, viewed.source) for viewed in operands]
    return result.over(graph, graph.rebuilt(op, [*inputs, *op.inputs[3:]]))
