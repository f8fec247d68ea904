"""Finds `softmax(q·k) · v`, working back from the second product.

This gives the op whatever the graph has, and leaves tidying to the rules for its operands.
"""

import math

from rocfuse import mlir
from rocfuse.dialects.definition import Op, Trait
from rocfuse.dialects.graph import has_one_use
from rocfuse.dialects.ops.attention import DTYPES, LARGEST_HEAD, NAME
from rocfuse.dialects.ops.contractions import SCALE
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.attention.combining import combined
from rocfuse.passes.rewrites.attention.guards import Guard
from rocfuse.passes.rewrites.attention.scores import Scores, read_scores
from rocfuse.passes.rewrites.driver import rule
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.passes.rewrites.matching import (
    LONGEST_IDIOM,
    aligned,
    keeps_matrices,
    last_two_swapped,
)
from rocfuse.types.datatypes import DType, Shape
from rocfuse.types.extents.symbolic import symbols_in


@rule("hip.matmul")
def attention(graph: RewriteGraph, op: Op) -> ir.Value | None:
    if op[SCALE] != 1 or op.perf_config is not None:
        return None
    if not op["transA"] and (y := _attended(graph, op, op.inputs[0], 1)) is not None:
        return y
    # Convolutional networks keep their channels first, and so compute vᵀ · weightsᵀ.
    weights = op.inputs[1] if op["transB"] else _untransposed(graph, op.inputs[1])
    return None if weights is None else _attended(graph, op, weights, 0)


def _untransposed(graph: RewriteGraph, value: ir.Value) -> ir.Value | None:
    op = graph.producer(value, "hip.transpose")
    swaps = op and tuple(op["perm"]) == last_two_swapped(op.result.rank)
    return op.inputs[0] if op and swaps and has_one_use(value) else None


def _attended(graph: RewriteGraph, op: Op, weights: ir.Value, values: int) -> ir.Value | None:
    """`values` is the number of the matmul's other input. If it is 0, the result is transposed."""
    softmax, guard = _read_weights(graph, weights)
    if softmax is None or softmax.result.size == 0:
        return None
    swap = last_two_swapped(op.result.rank)
    shape = op.result.shape if values else tuple(op.result.shape[axis] for axis in swap)
    tests_scores = guard is not None and guard.tests(softmax)
    scores = read_scores(graph, softmax.inputs[0], uses=1 + tests_scores)
    if scores is None or not _fits(shape, softmax, scores):
        return None
    zeroes_nans = guard is not None and guard.replaces_nans()
    zeroes_hidden = tests_scores or zeroes_nans
    if guard and guard.leaves_whole_weights(scores):
        scores, zeroes_hidden = scores.filled_with(-math.inf), True
    if zeroes_hidden:
        guard = None
    if guard and not (guard.is_by_row or (guard.is_by_key and guard.repeats_mask_of(scores))):
        return None

    build, heads, product = graph.build, _Heads(graph, softmax.result.shape), scores.product
    dtype = op.result.dtype if product.result.dtype is op.result.dtype else DType.F32
    q = heads.operand(product, 0, transposed=product["transA"])
    k = heads.operand(product, 1, transposed=not product["transB"])
    v = heads.operand(op, values, transposed=op["transB"] if values else not op["transA"])
    if guard and not guard.is_by_row:
        v, guard = _zeroed(graph, guard, heads, v, transposed=True), None
    masks = combined(build, scores.maskings, heads.mask)
    y = build.op(
        NAME,
        *(build.cast(x, dtype) for x in (q, k, v)),
        masks.mask,
        masks.keep,
        scale=scores.scale,
        fill=masks.fill,
        floor=masks.floor,
        zero_hidden_rows=zeroes_hidden,
        zero_nan_rows=zeroes_nans,
    )
    y = build.cast(y, op.result.dtype)
    if guard:
        y = _zeroed(graph, guard, heads, y, transposed=False)
    y = build.reshape(y, shape)
    return y if values else build.transpose(y, swap)


def _zeroed(
    graph: RewriteGraph, guard: Guard, heads: "_Heads", x: ir.Value, transposed: bool
) -> ir.Value:
    """Move the guard: zeroed rows of weights zero the result, and zeroed columns the values."""
    build = graph.build
    condition = heads.mask(guard.condition, guard.op.result.shape)
    if transposed:
        *batch, _, keys = aligned(mlir.type_of(condition).shape, 2)
        condition = build.reshape(condition, (*batch, keys, 1))
    sides = [x, build.scalar(0, mlir.type_of(x).dtype)]
    return build.op("hip.where", condition, *(sides if guard.carried == 1 else sides[::-1]))


def _fits(result: Shape, softmax: Op, scores: Scores) -> bool:
    """Whether attention can run it. A perf config on either matmul keeps them apart."""
    sizes = scores.depth, result[-1]
    return (
        not symbols_in(*sizes)
        and all(1 <= size <= LARGEST_HEAD for size in sizes)
        and math.prod(result[:-1]) == math.prod(softmax.result.shape[:-1])
        and scores.product.perf_config is None
    )


def _read_weights(graph: RewriteGraph, value: ir.Value) -> tuple[Op | None, Guard | None]:
    """The softmax over rows that `value` comes from, if nothing else needs its result."""
    guard, uses = None, 1
    for _ in range(2 * LONGEST_IDIOM):
        op = graph.definition(value)
        if op is None or op.result.dtype not in DTYPES or len(graph.users(value)) != uses:
            break
        if Trait.SOFTMAX in op.traits:
            is_over_rows = op.attributes.get("axis", -1) in (-1, op.result.rank - 1)
            return (op if is_over_rows else None), guard
        if op.name == "hip.cast" or keeps_matrices(op):
            value, uses = op.inputs[0], 1
        elif guard is None and (guard := Guard.of(graph, op)):
            value, uses = op.inputs[guard.carried], 1 + guard.replaces_nans()
        else:
            break
    return None, None


class _Heads:
    """Regroups whatever batch axes the graph has as the op's two."""

    def __init__(self, graph: RewriteGraph, scores: Shape) -> None:
        self.build = graph.build
        first, *others = aligned(scores, max(4, len(scores)))[:-2]
        self.batch, self.matrix = (first, math.prod(others)), scores[-2:]

    def operand(self, product: Op, number: int, transposed: bool) -> ir.Value:
        x, rank = product.inputs[number], product.types[number].rank
        if transposed:
            x = self.build.transpose(x, last_two_swapped(rank))
        return self._regrouped(x, product.result.shape[:-2])

    def mask(self, x: ir.Value, scores: Shape) -> ir.Value:
        shape = mlir.type_of(x).shape
        if scores[-2:] != self.matrix:
            # The queries and keys were split into rows and columns, for a bias along each.
            return self.build.reshape(self.build.expand(x, scores), self.batch + self.matrix)
        if aligned(scores[:-2], 2) == self.batch:
            return x
        if math.prod(shape[:-2]) == 1:
            return self.build.reshape(x, shape[-2:])
        return self._regrouped(x, scores[:-2])

    def _regrouped(self, x: ir.Value, batch: Shape) -> ir.Value:
        matrix = mlir.type_of(x).shape[-2:]
        return self.build.reshape(self.build.expand(x, batch + matrix), self.batch + matrix)
