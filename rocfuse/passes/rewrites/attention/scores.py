"""Reads how a softmax's input is made from q·k, and restates that as one scale and one mask."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from rocfuse.datatypes import DType, Shape
from rocfuse.dialects.definition import Op
from rocfuse.dialects.ops.attention import DTYPES
from rocfuse.dialects.ops.contractions import SCALE
from rocfuse.extents.symbolic import typical
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.graph import Graph
from rocfuse.passes.rewrites.matching import keeps_matrices, scaling

HIDING = -9984.0
"""-10,000 in bf16. Beside an ordinary score, one that is this low has a weight of 0."""
_ABSORBING = -1e15
"""Adding an ordinary score to this in f32 leaves it as it is, so adding is as good as filling."""
_MOST_STEPS = 12

Placing = Callable[[ir.Value, Shape], ir.Value]
"""Given a mask and the shape of the scores that it was put on, the mask for the fused op."""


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


def read_scores(graph: Graph, value: ir.Value, uses: int) -> Scores | None:
    """None unless the fused op can say the same, and nothing else needs the scores."""
    scores = _traced(graph, value, _MOST_STEPS, uses)
    if scores is None or not abs(scores.scale) <= float(np.finfo(np.float32).max):
        return None
    if all(each.fill is None or each.fill <= _ABSORBING for each in scores.maskings):
        return scores
    # A score would show through so mild a fill. A lower fill gives the same weights, unless
    # another mask can bring the visible keys down to the level of the hidden ones.
    if any(each.op.name != "hip.where" for each in scores.maskings):
        return None
    [(fill, factor), *others] = {(each.fill or 0, each.factor) for each in scores.maskings}
    return None if others or fill * factor > HIDING else scores.filled_with(_ABSORBING)


def _traced(graph: Graph, value: ir.Value, steps: int, uses: int = 1) -> Scores | None:
    op = graph.definition(value)
    if op is None or not steps or op.result.dtype not in DTYPES or len(graph.users(value)) != uses:
        return None
    if op.name == "hip.matmul":
        return Scores(op, op[SCALE])
    if op.name == "hip.cast" or keeps_matrices(op):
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


def _maskings(graph: Graph, op: Op) -> list[Masking]:
    """The ways in which `op` might be masking one of its inputs."""
    if op.name in ("hip.add", "hip.miopen.add"):
        return [Masking(op, 0), Masking(op, 1)]
    if op.name == "hip.sub":
        return [Masking(op, 0)]
    pairs = {"hip.where": ((1, 2), (2, 1)), "hip.max": ((0, 1), (1, 0))}.get(op.name, ())
    fills = [(carried, graph.number(op.inputs[other])) for carried, other in pairs]
    return [Masking(op, carried, fill) for carried, fill in fills if fill and fill <= HIDING]


def combined_mask(graph: Graph, scores: Scores, placed: Placing) -> ir.Value | None:
    """What the maskings would make of scores of zero, in f32."""
    build, mask = graph.build, None

    def number(value: float) -> ir.Value:
        with np.errstate(over="ignore"):
            return build.scalar(value, DType.F32)

    for each in scores.maskings:
        operand = placed(each.operand, each.op.result.shape)
        if each.fill is None:
            term = build.cast(operand, DType.F32)
            factor = math.copysign(each.factor, -1 if each.op.name == "hip.sub" else 1)
            term = term if factor == 1 else build.op("hip.mul", term, number(factor))
            mask = term if mask is None else build.op("hip.add", mask, term)
            continue
        sides = [number(0) if mask is None else mask, number(each.fill * each.factor)]
        if each.op.name == "hip.max":
            mask = build.op("hip.max", *sides)
        else:
            mask = build.op("hip.where", operand, *(sides if each.carried == 1 else sides[::-1]))
    return mask
