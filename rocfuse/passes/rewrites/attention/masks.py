"""Makes attention's mask smaller, or has `causal` take its place so that tiles are skipped."""

import math
from dataclasses import asdict, dataclass

import numpy as np

from rocfuse import mlir
from rocfuse.dialects.definition import Op
from rocfuse.dialects.ops.attention import NAME
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.attention.combining import visible
from rocfuse.passes.rewrites.attention.diagonals import Diagonals
from rocfuse.passes.rewrites.attention.triangles import Triangle, triangle_of
from rocfuse.passes.rewrites.driver import rule
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.passes.rewrites.matching import LONGEST_IDIOM, unwidened
from rocfuse.types.datatypes import Array
from rocfuse.types.extents.symbolic import least, possibly, symbols_in

_HIDING = -9984.0
"""This is -10,000 in bf16. Ordinary scores are so far above it that its tiles may be skipped."""


@dataclass(frozen=True)
class _Hiding:
    """What becomes of a hidden key's score."""

    fill: float = -math.inf
    adds_fill: bool = False

    @staticmethod
    def by(fill: float, *, is_added: bool) -> "_Hiding":
        return _Hiding(float(fill), is_added and bool(fill > -math.inf))

    @staticmethod
    def of(op: Op) -> "_Hiding":
        return _Hiding.by(op["fill"], is_added=op["adds_fill"])


@rule(NAME)
def mask_that_hides_nothing(graph: RewriteGraph, op: Op) -> ir.Value | None:
    if op.has(3) and not op.has(4) and op.types[3].dtype.is_bool and graph.number(op.inputs[3]):
        return graph.rebuilt(op, op.inputs[:3])
    return None


@rule(NAME)
def smaller_mask(graph: RewriteGraph, op: Op) -> ir.Value | None:
    for n in filter(op.has, (3, 4)):
        if expand := graph.producer(op.inputs[n], "hip.expand"):
            return graph.rebuilt(op, [*op.inputs[:n], expand.inputs[0], *op.inputs[n + 1 :]])
    if not op.has(3):
        return None
    mask = op.inputs[3]
    narrow, kept = unwidened(graph, mask), _kept_side(graph, mask)
    if narrow != mask and mlir.type_of(narrow).dtype is op.result.dtype:
        return graph.rebuilt(op, [*op.inputs[:3], narrow, *op.inputs[4:]])
    if kept is None or op.has(4) or op["fill"] > -math.inf:
        return None
    where, side = kept
    if graph.number(where.inputs[side]) != 0:
        return None
    return graph.rebuilt(op, [*op.inputs[:3], visible(graph.build, where.inputs[0], side)])


def _kept_side(graph: RewriteGraph, mask: ir.Value) -> tuple[Op, int] | None:
    """Match a `where` with -inf on one side, and return it with the other side's number."""
    where = graph.producer(mask, "hip.where")
    for kept, other in ((1, 2), (2, 1)):
        if where and graph.number(where.inputs[other]) == -math.inf:
            return where, kept
    return None


_Split = tuple[ir.Value | None, int]
"""What is left of a mask, and the last diagonal that it shows."""


@rule(NAME)
def causal_mask(graph: RewriteGraph, op: Op) -> ir.Value | None:
    queries, keys = op.types[0].shape[2], op.types[1].shape[2]
    if not op.has(3) or 0 in (keys, op.result.size):
        return None
    diagonals = Diagonals(graph, queries, keys)
    found = _of_literals(diagonals, op) or _of_triangles(diagonals, op) or _of_a_part(diagonals, op)
    if found is None:
        return None
    (rest, diagonal), hiding = found
    diagonal = least(diagonal, op["diagonal"]) if op["causal"] else diagonal
    is_causal = possibly(diagonal < keys - 1)
    return graph.rebuilt(
        op,
        [*op.inputs[:3], *([] if rest is None else [rest, *op.inputs[4:]])],
        causal=is_causal,
        diagonal=diagonal if is_causal else 0,
        **asdict(hiding if is_causal or rest is not None else _Hiding()),
    )


@rule(NAME)
def keep_up_to_the_diagonal(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """Remove a triangle from `keep` where causality already hides those keys."""
    queries, keys = op.types[0].shape[2], op.types[1].shape[2]
    if not op.has(4) or not op["causal"] or 0 in (keys, op.result.size):
        return None
    found = _without_triangle(Diagonals(graph, queries, keys), op.inputs[4], LONGEST_IDIOM)
    if found is None or possibly(found[1] < op["diagonal"]):
        return None
    return graph.rebuilt(op, [*op.inputs[:4], found[0]])


def _may_hide(op: Op, hiding: _Hiding) -> bool:
    """Whether the op can hide keys in this way. It has one fill for all hidden keys."""
    return hiding.fill <= _HIDING and (not op["causal"] or hiding == _Hiding.of(op))


def _of_literals(diagonals: Diagonals, op: Op) -> tuple[_Split, _Hiding] | None:
    """Split a mask that is the same all along each diagonal, and hides all the last ones alike."""
    limit = op["diagonal"] if op["causal"] else diagonals.keys
    if symbols_in(diagonals.queries, diagonals.keys, limit):
        return None
    bias, keep = (diagonals.of(op.inputs[n]) if op.has(n) else np.True_ for n in (3, 4))
    matters = diagonals.offsets <= limit
    if bias is None or keep is None or not matters.any():
        return None
    if bias.dtype == bool:
        bias, keep = np.where(bias, 0, op["fill"]), bias | op["adds_fill"]
    bias, keep = (x[matters] for x in np.broadcast_arrays(bias.astype(np.float64), keep))
    hiding = _Hiding.by(bias[-1], is_added=bool(keep[-1]))
    if _may_hide(op, hiding):
        is_hidden = (bias == hiding.fill) & ((keep == keep[-1]) | np.isinf(bias))
    else:
        hiding, is_hidden = _Hiding.of(op), np.zeros_like(keep)
    if is_hidden.all():
        return None
    count = np.flatnonzero(~is_hidden)[-1] + 1
    last = int(diagonals.offsets[count - 1])
    if keep[:count].all() and not bias[:count].any():
        return (None, last), hiding
    # Of a sliding window, say, at least the tiles above it can be skipped.
    return ((op.inputs[3], last), hiding) if is_hidden[-1] else None


def _of_triangles(diagonals: Diagonals, op: Op) -> tuple[_Split, _Hiding] | None:
    """Match a float mask that is only a triangle, with the same triangle in any `keep`."""
    mask, keep = (_symbolic(diagonals, op.inputs[n]) if op.has(n) else None for n in (3, 4))
    if mask is None or op.types[3].dtype.is_bool or mask.sides[0] != 0:
        return None
    if op.has(4) and not (keep and keep.diagonal == mask.diagonal and keep.sides[0]):
        return None
    hiding = _Hiding.by(mask.sides[1], is_added=keep is None or bool(keep.sides[1]))
    return ((None, mask.diagonal), hiding) if _may_hide(op, hiding) else None


def _of_a_part(diagonals: Diagonals, op: Op) -> tuple[_Split, _Hiding] | None:
    hiding = _Hiding.of(op) if op.types[3].dtype.is_bool else _Hiding()
    if not _may_hide(op, hiding):
        return None
    found = _without_triangle(diagonals, op.inputs[3], LONGEST_IDIOM)
    if found is None or (found[0] is None and op.has(4)):
        return None
    return found, hiding


def _symbolic(diagonals: Diagonals, mask: ir.Value) -> Triangle | None:
    """A mask that is nothing but a triangle, and that has symbols in its shape or its making."""
    op, matrix = diagonals.graph.definition(mask), (diagonals.queries, diagonals.keys)
    return triangle_of(diagonals.graph, mask, matrix) if op and op.is_symbolic else None


def _without_triangle(
    diagonals: Diagonals, mask: ir.Value, depth: int, hides: bool = False
) -> _Split | None:
    """Take a triangle of false or -inf out of a combination. With `hides`, true hides a key."""
    graph = diagonals.graph
    is_fixed = not symbols_in(diagonals.queries, diagonals.keys)
    if is_fixed and (vector := diagonals.of(mask)) is not None:
        bias = _as_bias(~vector if hides else vector)
        count = int((bias == 0).sum())
        is_triangle = count and (bias[count:] == -math.inf).all()
        return (None, int(diagonals.offsets[count - 1])) if is_triangle else None
    if triangle := _symbolic(diagonals, mask):
        below, above = _as_bias(~triangle.sides if hides else triangle.sides)
        if (below, above) == (0, -math.inf):
            return None, triangle.diagonal
    if not depth:
        return None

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
