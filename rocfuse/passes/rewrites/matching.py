"""Reads the small idioms that norms, softmax and GELU are spelled with."""

import math
from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects.definition import Op
from rocfuse.dialects.graph import RESHAPES
from rocfuse.elements.spaces import Rows
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.arithmetic import SIGNIFICANT_BITS
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.types.datatypes import DType, Shape
from rocfuse.types.extents.symbolic import possibly, symbols_in

LONGEST_IDIOM = 4
"""How many ops a matcher looks through, which keeps matching linear."""


def is_close(found: float, wanted: float, dtype: DType) -> bool:
    """Whether `found` is `wanted` but for the rounding of a few literals to `dtype`."""
    written_out = 1e-10 if dtype is DType.F64 else 1e-6
    tolerance = max(1.5 * 2.0 ** (1 - SIGNIFICANT_BITS[dtype]), written_out)
    return math.isclose(found, wanted, rel_tol=tolerance)


def either_order(op: Op) -> list[tuple[ir.Value, ir.Value]]:
    a, b = op.inputs
    return [(a, b), (b, a)] if op.name in ("hip.add", "hip.mul") else [(a, b)]


def aligned(shape: Shape, rank: int) -> Shape:
    """`shape` as broadcasting sees it."""
    return (1,) * (rank - len(shape)) + shape


def last_two_swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def keeps_matrices(op: Op) -> bool:
    """Whether `op` is a reshape of all but the last two axes."""
    if not op.definition.is_reshape or min(op.types[0].rank, op.result.rank) < 2:
        return False
    return op.types[0].shape[-2:] == op.result.shape[-2:]


def scaling(graph: RewriteGraph, op: Op) -> tuple[ir.Value, float] | None:
    """Match `op` as a value of its own shape times a finite, nonzero literal."""
    for x, other in either_order(op) if op.name in ("hip.mul", "hip.div") else ():
        number = graph.number(other)
        if number and math.isfinite(number) and mlir.type_of(x) == op.result:
            return x, number if op.name == "hip.mul" else 1 / number
    return None


def unreshaped(graph: RewriteGraph, value: ir.Value) -> ir.Value:
    reshape = graph.producer(value, *RESHAPES)
    return reshape.inputs[0] if reshape else value


def uncast(graph: RewriteGraph, value: ir.Value) -> ir.Value:
    cast = graph.producer(value, "hip.cast")
    return cast.inputs[0] if cast else value


def unwidened(graph: RewriteGraph, value: ir.Value) -> ir.Value:
    """The 16-bit float that `value` is the f32 copy of, or else `value`."""
    cast = graph.producer(value, "hip.cast")
    is_widening = cast and cast.types[0].dtype.is_narrow_float and cast.result.dtype is DType.F32
    return cast.inputs[0] if cast and is_widening else value


def as_power(graph: RewriteGraph, value: ir.Value) -> tuple[ir.Value, float]:
    """Match `value` as `base ** exponent`, looking through reciprocals and square roots."""
    exponent = 1.0
    for _ in range(LONGEST_IDIOM):
        op = graph.producer(value, "hip.sqrt", "hip.reciprocal", "hip.pow", "hip.div", *RESHAPES)
        if op is None:
            break
        if op.name == "hip.div" and graph.number(op.inputs[0]) == 1:
            value, exponent = op.inputs[1], -exponent
        elif op.name == "hip.pow" and op["exponent"] in (-1, -0.5, 0.5):
            value, exponent = op.inputs[0], exponent * op["exponent"]
        elif op.name in ("hip.div", "hip.pow"):
            break
        else:
            value = op.inputs[0]
            exponent *= {"hip.sqrt": 0.5, "hip.reciprocal": -1}.get(op.name, 1)
    return value, exponent


def squared(graph: RewriteGraph, value: ir.Value) -> ir.Value | None:
    """Return the value whose square is `value`, if there is one."""
    op = graph.producer(value, "hip.mul", "hip.pow")
    if op is None or op.types[0] != op.result:
        return None
    is_square = op["exponent"] == 2 if op.name == "hip.pow" else op.inputs[0] == op.inputs[1]
    return op.inputs[0] if is_square else None


@dataclass(frozen=True)
class Statistic:
    """One number for each row of `of`."""

    of: ir.Value
    rows: Rows

    def lines_up(self, value: ir.Value) -> bool:
        """Whether `value`, which holds these numbers, broadcasts each onto its own row."""
        rows = self.rows
        per_row = tuple(1 if axis in rows.axes else n for axis, n in enumerate(rows.shape))
        return aligned(mlir.type_of(value).shape, len(per_row)) == per_row


def reduced(graph: RewriteGraph, value: ir.Value, name: str) -> Statistic | None:
    op = graph.producer(unreshaped(graph, value), name)
    if op is None or op.definition.rows is None:
        return None
    rows = op.definition.rows(op)
    return Statistic(op.inputs[0], rows) if rows.axes and possibly(op.types[0].size != 0) else None


def averaged(graph: RewriteGraph, value: ir.Value) -> Statistic | None:
    """Match a mean, or a sum that literals scale into a mean."""
    factor, dtype = 1.0, mlir.type_of(value).dtype
    for _ in range(LONGEST_IDIOM):
        if mean := reduced(graph, value, "hip.reduce_mean"):
            return mean if is_close(factor, 1, dtype) else None
        if total := reduced(graph, value, "hip.reduce_sum"):
            length = total.rows.length
            return total if not symbols_in(length) and is_close(factor * length, 1, dtype) else None
        op = graph.producer(unreshaped(graph, value), "hip.mul", "hip.div")
        scalings = [(x, graph.number(other)) for x, other in either_order(op)] if op else []
        value, number = next(((x, n) for x, n in scalings if n), (value, None))
        if op is None or number is None:
            return None
        factor = factor * number if op.name == "hip.mul" else factor / number
    return None
