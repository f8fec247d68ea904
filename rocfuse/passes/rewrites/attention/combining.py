"""Restates the ops that mask a softmax's scores as the inputs and attributes of attention.

Sums and `where`s, in any order, come to `where(keep, score, 0) + mask`. The mask is what they would
make of scores of zero, and `keep` is false wherever one of them replaces the score.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from rocfuse.dialects.builder import Builder
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.attention.scores import Masking
from rocfuse.types.datatypes import DType, Shape

Placing = Callable[[ir.Value, Shape], ir.Value]
"""Maps a mask and the shape of its scores to the mask for the fused op."""


@dataclass(frozen=True)
class Combined:
    mask: ir.Value | None
    keep: ir.Value | None
    fill: float
    floor: float


def combined(build: Builder, maskings: Sequence[Masking], placed: Placing) -> Combined:
    floors = [each.scaled_fill for each in maskings if each.op.name == "hip.max"]
    floor = max((x for x in floors if x is not None), default=-math.inf)
    steps = {x: placed(x.operand, x.op.result.shape) for x in maskings if x.op.name != "hip.max"}
    shown = [visible(build, steps[x], x.carried) for x in steps if x.fill is not None]
    keep = reduce(partial(build.op, "hip.and"), shown) if shown else None
    fills = {each.scaled_fill for each in steps}
    if len(fills) == 1 and (fill := fills.pop()) is not None:
        return Combined(keep, None, fill, floor)
    mask = None
    for each, operand in steps.items():
        mask = _applied(build, each, operand, mask)
    return Combined(mask, keep, -math.inf, floor)


def visible(build: Builder, condition: ir.Value, kept: int) -> ir.Value:
    """A mask that is true where a `where` on `condition` takes its input number `kept`."""
    condition = build.cast(condition, DType.I1)
    return condition if kept == 1 else build.op("hip.not", condition)


def _applied(build: Builder, step: Masking, operand: ir.Value, mask: ir.Value | None) -> ir.Value:
    def number(value: float) -> ir.Value:
        with np.errstate(over="ignore"):
            return build.scalar(value, DType.F32)

    if step.scaled_fill is not None:
        sides = [number(0) if mask is None else mask, number(step.scaled_fill)]
        return build.op("hip.where", operand, *(sides if step.carried == 1 else sides[::-1]))
    term = build.cast(operand, DType.F32)
    factor = math.copysign(step.factor, -1 if step.op.name == "hip.sub" else 1)
    term = term if factor == 1 else build.op("hip.mul", term, number(factor))
    return term if mask is None else build.op("hip.add", mask, term)
