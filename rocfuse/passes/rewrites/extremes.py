"""Scaling a tensor by its own extremes, as dynamic quantisation does, in two kernels.

The first takes each row's extremes, and can be the kernel that makes the rows. The second would
need a third before it, to combine those. Instead each of its workgroups combines them for itself:

    x as [columns, rows]  /  max(extremes of the rows, repeated as [columns, rows], axis 1)

Any order gives the same extreme, so no bit changes.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects.definition import Kind, Op
from rocfuse.dialects.graph import OpNode
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.passes.rewrites.matching import uncast
from rocfuse.types.datatypes import Shape
from rocfuse.types.extents.symbolic import symbols_in

FEWEST_COLUMNS = 64
"""The second kernel has a row for each, and so fewer would not fill the GPU."""
_NAMES = ("hip.reduce_min", "hip.reduce_max")


@dataclass(frozen=True)
class Scaling:
    x: ir.Value
    extremes: list[OpNode]
    followers: list[OpNode]
    """The pointwise ops on the extremes, and on those and `x`, in order."""
    follows_rows: bool
    """Whether a norm or the like makes `x`, and so has its rows at hand."""


def scalings(graph: RewriteGraph) -> Iterator[Scaling]:
    """Each is found only after the one before has been dealt with."""
    by_source: dict[ir.Value, list[OpNode]] = defaultdict(list)
    for node in graph.nodes():
        if node.name in _NAMES and (op := node.op) and op.result.size == 1 and _has_rows(op):
            by_source[op.inputs[0]].append(node)
    for extremes in by_source.values():
        x = _view(extremes[0]).inputs[0]
        followers = _followers(graph, x, extremes)
        if any(_view(node).result.shape == mlir.type_of(x).shape for node in followers):
            maker = graph.definition(uncast(graph, x))
            yield Scaling(x, extremes, followers, bool(maker and maker.kind is Kind.REDUCTION))


def in_two_kernels(graph: RewriteGraph, scaling: Scaling) -> None:
    build, tensor = graph.build, mlir.type_of(scaling.x)
    columns = tensor.shape[-1]
    spread = (columns, tensor.size // columns)
    repeated: dict[ir.Value, ir.Value] = {}
    replacements = {}

    def operand(x: ir.Value) -> ir.Value:
        return repeated.get(x) or build.reshape(x, () if mlir.type_of(x).size == 1 else spread)

    for node in (*scaling.extremes, *scaling.followers):
        op, [old] = _view(node), node.results
        with graph.before(node):
            if op.kind is Kind.REDUCTION:
                of_rows = build.op(op.name, scaling.x, build.integers([-1]))
                copies = build.expand(build.reshape(of_rows, spread[1:]), spread)
                new = build.op(op.name, copies, build.integers([1]))
            else:
                new = graph.broadcast_like(op, list(map(operand, op.inputs)))
            repeated[old] = new
            once = build.slice(new, 0, 0, 1) if op.result.size == 1 else new
            replacements[old] = build.reshape(once, op.result.shape)
    for old, new in replacements.items():
        graph.replace(old, new)


def _has_rows(op: Op) -> bool:
    """An image's last axis may not be the one that lies along memory."""
    x = op.types[0]
    return x.rank in (2, 3) and not symbols_in(x.shape[-1]) and x.shape[-1] >= FEWEST_COLUMNS


def _followers(graph: RewriteGraph, x: ir.Value, extremes: list[OpNode]) -> list[OpNode]:
    shape, found = mlir.type_of(x).shape, []
    reached = {node.results[0] for node in extremes}

    def is_at_hand(y: ir.Value | None) -> bool:
        if y is None:
            return False
        return y in reached or mlir.type_of(y).size == 1 or uncast(graph, y) == uncast(graph, x)

    waiting = {user for y in reached for user in graph.users(y)}
    for node in graph.nodes():
        if not waiting:
            break
        op = node.op if node in waiting else None
        if op and _can_follow(op, shape) and all(map(is_at_hand, op.inputs)):
            found.append(node)
            reached.add(node.results[0])
            waiting.update(graph.users(node.results[0]))
        waiting.discard(node)
    return found


def _can_follow(op: Op, shape: Shape) -> bool:
    is_shaped = op.result.size == 1 or (
        op.result.shape == shape and shape in (t.shape for t in op.types)
    )
    return op.kind is Kind.POINTWISE and is_shaped and op.demand is None


def _view(node: OpNode) -> Op:
    assert node.op is not None
    return node.op
