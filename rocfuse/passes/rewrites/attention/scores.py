"""Reads how a softmax's input is made from q·k, and moves its scale into that product."""

import math
from dataclasses import dataclass, replace

import numpy as np

from rocfuse import mlir
from rocfuse.dialects import table
from rocfuse.dialects.definition import Kind, Op, Trait
from rocfuse.dialects.graph import has_one_use
from rocfuse.dialects.ops.attention import DTYPES
from rocfuse.dialects.ops.contractions import SCALE
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.driver import rule
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.passes.rewrites.matching import LONGEST_IDIOM, scaling, unwidened
from rocfuse.passes.rewrites.precision import SMALLEST_NORMAL_F16
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import typical

_MOST_STEPS = 12
_F32 = np.finfo(np.float32)


@dataclass(frozen=True)
class Masking:
    """One op that masks the scores."""

    op: Op
    carried: int
    """The number of the input that the scores come in by."""
    fill: float | None = None
    """What a `where` puts in a score's place, or a `max` raises it to."""
    factor: float = 1.0
    """What the scores are multiplied by afterwards."""

    @property
    def operand(self) -> ir.Value:
        return self.op.inputs[0 if self.op.name == "hip.where" else 1 - self.carried]

    @property
    def scaled_fill(self) -> float | None:
        """The fill as the softmax gets it, in f32."""
        with np.errstate(over="ignore"):
            return None if self.fill is None else float(np.float32(self.fill * self.factor))

    @property
    def is_finite_in_f32(self) -> bool:
        """A fill of -inf is allowed. A factor that f32 cannot hold would turn a mask into NaN."""
        has_factor = float(_F32.smallest_normal) <= self.factor <= float(_F32.max)
        return has_factor and (self.scaled_fill or 0) < math.inf


@dataclass(frozen=True)
class Scores:
    product: Op
    scale: float
    maskings: tuple[Masking, ...] = ()

    @property
    def depth(self) -> int:
        return self.product.types[0].shape[-2 if self.product["transA"] else -1]

    def scaled(self, factor: float) -> "Scores":
        maskings = tuple(replace(each, factor=each.factor * factor) for each in self.maskings)
        return Scores(self.product, self.scale * factor, maskings)

    def masked(self, masking: Masking) -> "Scores":
        return replace(self, maskings=(*self.maskings, masking))

    def filled_with(self, fill: float) -> "Scores":
        return replace(self, maskings=tuple(replace(x, fill=fill) for x in self.maskings))


def read_scores(graph: RewriteGraph, value: ir.Value, uses: int) -> Scores | None:
    """Return None unless the fused op can express the same, and nothing else needs the scores."""
    scores = _traced(graph, value, _MOST_STEPS, uses)
    if scores is None or not abs(scores.scale) <= float(_F32.max):
        return None
    if scores.product.result.shape[-2:] != mlir.type_of(value).shape[-2:]:
        return None
    if not all(each.is_finite_in_f32 for each in scores.maskings):
        return None
    # The op raises its scores to a floor only as its last step.
    return None if any(each.op.name == "hip.max" for each in scores.maskings[:-1]) else scores


def _traced(graph: RewriteGraph, value: ir.Value, steps: int, uses: int = 1) -> Scores | None:
    op = graph.definition(value)
    if op is None or not steps or op.result.dtype not in DTYPES or len(graph.users(value)) != uses:
        return None
    if op.name == "hip.matmul":
        return Scores(op, op[SCALE])
    if op.name == "hip.cast" or op.definition.is_reshape:
        return _traced(graph, op.inputs[0], steps - 1)
    if scaled := scaling(graph, op):
        x, factor = scaled
        scores = _traced(graph, x, steps - 1)
        # A negative factor would turn a mask into its opposite.
        return scores.scaled(factor) if scores and (factor > 0 or not scores.maskings) else None
    readings = [
        scores.masked(masking)
        for masking in _maskings(graph, op)
        if op.types[masking.carried] == op.result
        and (scores := _traced(graph, op.inputs[masking.carried], steps - 1))
    ]
    # A bias can be a product too, but a shallower one.
    return max(readings, key=lambda scores: typical(scores.depth), default=None)


def _maskings(graph: RewriteGraph, op: Op) -> list[Masking]:
    """The ways in which `op` might be masking one of its inputs."""
    if op.name in ("hip.add", "hip.miopen.add"):
        return [Masking(op, 0), Masking(op, 1)]
    if op.name == "hip.sub":
        return [Masking(op, 0)]
    pairs = {"hip.where": ((1, 2), (2, 1)), "hip.max": ((0, 1), (1, 0))}.get(op.name, ())
    fills = [(carried, graph.number(op.inputs[other])) for carried, other in pairs]
    return [Masking(op, carried, fill) for carried, fill in fills if fill is not None]


@rule("hip.mul", "hip.div")
def scale_into_scores(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """Keep scores finite in f16, where q·k may overflow before it is scaled.

    This is for attention that stays spelled out, as it does if its weights are returned.
    """
    if (scaled := scaling(graph, op)) is None:
        return None
    # `--narrow` leaves a factor in f32 if f16 would round it.
    scores, factor = unwidened(graph, scaled[0]), scaled[1]
    product = graph.producer(scores, "hip.matmul")
    if product is None or product.result.dtype is not DType.F16:
        return None
    scale = product[SCALE] * factor
    if op.result.dtype is DType.F32 and abs(scale) < SMALLEST_NORMAL_F16:
        return None  # the scores would vanish in f16
    if abs(factor) < 1 and leads_to_softmax(graph, scores):
        smaller = graph.rebuilt(product, product.inputs, **{SCALE: scale})
        return graph.build.cast(smaller, op.result.dtype)
    return None


def leads_to_softmax(graph: RewriteGraph, value: ir.Value) -> bool:
    """Follow the value through the scale, and through any masks, casts and views."""
    for _ in range(2 * LONGEST_IDIOM):
        if not has_one_use(value):
            break
        [user] = graph.users(value)
        if user.op is None or user.op.kind not in (Kind.POINTWISE, Kind.VIEW):
            return user.name in table.names_with(Trait.SOFTMAX)
        value = user.results[0]
    return False
