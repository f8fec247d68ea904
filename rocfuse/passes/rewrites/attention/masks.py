"""Makes attention's mask smaller, or has `causal` take its place so that tiles are skipped."""

import math

import numpy as np

from rocfuse import mlir
from rocfuse.datatypes import Array, DType
from rocfuse.dialects.definition import Op
from rocfuse.dialects.ops.attention import NAME
from rocfuse.extents.symbolic import least, possibly, surely, symbols_in
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.attention.diagonals import Diagonals
from rocfuse.passes.rewrites.attention.scores import HIDING
from rocfuse.passes.rewrites.attention.triangles import triangle_of
from rocfuse.passes.rewrites.driver import rule
from rocfuse.passes.rewrites.graph import Graph
from rocfuse.passes.rewrites.matching import LONGEST_IDIOM, unwidened


@rule(NAME)
def smaller_mask(graph: Graph, op: Op) -> ir.Value | None:
    if not op.has(3):
        return None
    mask = op.inputs[3]
    narrow = unwidened(graph, mask)
    if expand := graph.producer(mask, "hip.expand"):
        mask = expand.inputs[0]
    elif narrow != mask and mlir.type_of(narrow).dtype is op.result.dtype:
        mask = narrow
    elif (kept := _kept_side(graph, mask)) and graph.number(kept[0].inputs[kept[1]]) == 0:
        mask = _visible(graph, *kept)
    else:
        return None
    return graph.rebuilt(op, [*op.inputs[:3], mask])


def _kept_side(graph: Graph, mask: ir.Value) -> tuple[Op, int] | None:
    """A `where` with -inf on one side, and the number of the other."""
    where = graph.producer(mask, "hip.where")
    for kept, other in ((1, 2), (2, 1)):
        if where and graph.number(where.inputs[other]) == -math.inf:
            return where, kept
    return None


def _visible(graph: Graph, where: Op, kept: int) -> ir.Value:
    condition = graph.build.cast(where.inputs[0], DType.I1)
    return condition if kept == 1 else graph.build.op("hip.not", condition)


@rule(NAME)
def causal_mask(graph: Graph, op: Op) -> ir.Value | None:
    queries, keys = op.types[0].shape[2], op.types[1].shape[2]
    if not op.has(3) or 0 in (keys, op.result.size):
        return None
    diagonals, mask = Diagonals(graph, queries, keys), op.inputs[3]
    limit = op["diagonal"] if op["causal"] else keys
    if not symbols_in(queries, keys, limit) and (vector := diagonals.of(mask)) is not None:
        found = _of_a_literal(diagonals, mask, vector, limit)
    else:
        found = _of_symbols(diagonals, mask, is_alone=True)
        found = found or _without_triangle(diagonals, mask, LONGEST_IDIOM)
    if found is None:
        return None
    rest, diagonal = found[0], least(found[1], limit) if op["causal"] else found[1]
    is_causal = possibly(diagonal < keys - 1)
    inputs = [*op.inputs[:3], rest]
    return graph.rebuilt(op, inputs, causal=is_causal, diagonal=diagonal if is_causal else 0)


_Split = tuple[ir.Value | None, int]
"""What is left of a mask, and the last diagonal that it shows."""


def _of_a_literal(diagonals: Diagonals, mask: ir.Value, vector: Array, limit: int) -> _Split | None:
    """A low finite number hides a key too, but only in a row that has a visible one."""
    bias, offsets = _as_bias(vector), diagonals.offsets
    shown = offsets[~(bias <= HIDING)]
    if not shown.size:
        return None
    last = int(shown[-1])
    is_triangle = not bias[offsets <= last].any()
    if np.isfinite(bias[offsets > last]).any():
        in_every_row = (offsets >= 0) & (offsets <= min(limit, diagonals.keys - diagonals.queries))
        if not (last >= 0 if is_triangle else (bias[in_every_row] == 0).any()):
            return None
    if is_triangle:
        return None, last
    # Of a sliding window, say, at least the tiles above it can be skipped.
    return (mask, last) if last < min(limit, diagonals.keys - 1) else None


def _of_symbols(
    diagonals: Diagonals, mask: ir.Value, hides: bool = False, is_alone: bool = False
) -> _Split | None:
    """A mask that is nothing but a triangle, and that has symbols in its shape or its making."""
    op, matrix = diagonals.graph.definition(mask), (diagonals.queries, diagonals.keys)
    triangle = triangle_of(diagonals.graph, mask, matrix) if op and op.is_symbolic else None
    if triangle is None:
        return None
    below, above = _as_bias(~triangle.sides if hides else triangle.sides)
    always_shows_a_key = is_alone and surely(triangle.diagonal >= 0)
    is_causal = below == 0 and above <= (HIDING if always_shows_a_key else -math.inf)
    return (None, triangle.diagonal) if is_causal else None


def _without_triangle(
    diagonals: Diagonals, mask: ir.Value, depth: int, hides: bool = False
) -> _Split | None:
    """Takes a triangle of -inf out of a combination of masks. `hides`: a true hides its key."""
    graph = diagonals.graph
    is_fixed = not symbols_in(diagonals.queries, diagonals.keys)
    if is_fixed and (vector := diagonals.of(mask)) is not None:
        bias = _as_bias(~vector if hides else vector)
        count = int((bias == 0).sum())
        is_triangle = count and (bias[count:] == -math.inf).all()
        return (None, int(diagonals.offsets[count - 1])) if is_triangle else None
    if (whole := _of_symbols(diagonals, mask, hides)) or not depth:
        return whole

    def replacing(op: Op, n: int, hides: bool, alone: ir.Value | None) -> _Split | None:
        """`alone` is what `op` comes to if its input `n` is nothing but the triangle."""
        found = _without_triangle(diagonals, op.inputs[n], depth - 1, hides)
        if found is None or found[0] is None:
            return found and (alone, found[1])
        return graph.rebuilt(op, [*op.inputs[:n], found[0], *op.inputs[n + 1 :]]), found[1]

    if both := graph.producer(mask, "hip.or" if hides else "hip.and", "hip.add"):
        a, b = both.inputs
        return replacing(both, 0, hides, b) or replacing(both, 1, hides, a)
    if negation := graph.producer(mask, "hip.not"):
        return replacing(negation, 0, not hides, None)
    if (side := _kept_side(graph, mask)) and side[0].types[0].dtype.is_bool:
        where, kept = side
        return replacing(where, 0, kept == 2, where.inputs[kept])
    return None


def _as_bias(vector: Array) -> Array:
    return np.where(vector, 0, -math.inf) if vector.dtype == bool else vector.astype(np.float64)


RULES = (smaller_mask, causal_mask)
