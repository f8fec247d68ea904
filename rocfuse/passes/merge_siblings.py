"""Makes one contraction of those that share their left operand, as Q, K and V do.

q = matmul(x, Wq) + bq              all = matmul(x, concat(Wq, Wk)) + concat(bq, bk)
k = matmul(x, Wk) + bk      ->      q, k = slices of all
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from rocfuse import mlir
from rocfuse.dialects import constants
from rocfuse.dialects.graph import OpNode
from rocfuse.dialects.ops import packed
from rocfuse.dialects.ops.contractions import QUANTIZED_MATMUL
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.conv_siblings import conv_families, merge_convs
from rocfuse.passes.rewrites.graph import GraphPass, RewriteGraph
from rocfuse.passes.rewrites.integer_siblings import Lockstep
from rocfuse.passes.rewrites.siblings import Sibling, SiblingFinder, worth_merging
from rocfuse.support.traversal import bottom_up

_PRODUCTS = ("hip.matmul", "hip.gemm", packed.MATMUL)
_NEUTRAL = {"hip.add": -0.0, "hip.mul": 1.0, "hip.div": 1.0}
"""The operand for a sibling that lacks a step of the epilogue. -0 keeps a zero's sign."""


@dataclass(frozen=True)
class MergeSiblings(GraphPass):
    """Merge matmuls or convolutions of one tensor by several weights, and slice the result."""

    name = "merge-siblings"

    def rewrite_graph(self, graph: RewriteGraph) -> None:
        _merge_integer_products(graph)
        _merge_convolutions(graph)
        nodes = graph.nodes()
        families: dict[Hashable, list[OpNode]] = defaultdict(list)
        for node in nodes:
            if node.name in _PRODUCTS and len(node.operation.operands) > 1:
                families[node.name, node.operation.operands[1]].append(node)
        candidates = [family for family in families.values() if len(family) > 1]
        if not candidates:
            return
        finder = SiblingFinder(graph, nodes)
        groups = [worth_merging(group) for family in candidates for group in finder.groups(family)]
        places = {node: place for place, node in enumerate(nodes)}
        for group in filter(None, groups):
            _hoist(graph, [x for sibling in group for x in sibling.weights], group[0].node, places)
            with graph.before(group[0].node):
                _merge(graph, group)
        graph.remove_dead_code()


def _merge_integer_products(graph: RewriteGraph) -> None:
    nodes = graph.nodes()
    products = [node for node in nodes if node.name == QUANTIZED_MATMUL]
    if len(products) < 2:
        return
    finder, places = SiblingFinder(graph, nodes), {node: n for n, node in enumerate(nodes)}
    families: dict[Hashable, list[OpNode]] = defaultdict(list)
    for node in products:
        op = node.op
        if op and op.inputs[1] in finder.weights and op.types[1].rank == 2 and not op["transB"]:
            families[op.inputs[0], op.types[1].dtype, op["transA"]].append(node)
    for family in (family for family in families.values() if len(family) > 1):
        siblings = Lockstep(graph, family, finder.weights)
        if all(map(finder.strands_nothing, siblings.ends)):
            first = min(graph.sources(siblings.ends), key=places.__getitem__)
            _hoist(graph, siblings.weights, first, places)
            with graph.before(first):
                siblings.merge()
    graph.remove_dead_code()


def _merge_convolutions(graph: RewriteGraph) -> None:
    nodes = graph.nodes()
    images = [node.operation.operands[1] for node in nodes if node.name == "hip.conv" and node.op]
    if len(set(images)) == len(images):
        return
    places = {node: place for place, node in enumerate(nodes)}
    for family in conv_families(nodes, SiblingFinder(graph, nodes).weights):
        first = next(iter(family))
        _hoist(graph, [x for op in family.values() for x in op.data_inputs()[1:]], first, places)
        with graph.before(first):
            merge_convs(graph, family)
    graph.remove_dead_code()


def _hoist(
    graph: RewriteGraph, weights: list[ir.Value], first: OpNode, places: dict[OpNode, int]
) -> None:
    """Move every sibling's weights in front of the first sibling."""

    def later(values: Iterable[ir.Value]) -> list[OpNode]:
        return [node for node in graph.sources(values) if places[node] >= places[first]]

    for node in list(bottom_up(later(weights), lambda node: later(node.operation.operands))):
        node.operation.move_before(first.operation)
        places[node] = places[first] - 1


def _merge(graph: RewriteGraph, group: list[Sibling]) -> None:
    build, op = graph.build, group[0].op

    def side_by_side(operands: list[ir.Value | None], neutral: float) -> ir.Value:
        rows = []
        for sibling, x in zip(group, operands):
            number = neutral if x is None else graph.number(x)
            if number is not None:
                row = constants.create(np.full(sibling.width, number, op.result.dtype.numpy))
            else:
                row = build.expand(build.reshape(x, [mlir.type_of(x).size]), [sibling.width])
            rows.append(row)
        return build.concat(rows, 0)

    def stacked(number: int) -> ir.Value:
        """Packed weights have a row for each column of the result, and so do their scales."""
        shapes = ((s.width, s.op.types[number].size // s.width) for s in group)
        return build.concat(
            [build.reshape(s.op.inputs[number], x) for s, x in zip(group, shapes)], 0
        )

    # The left operand is read afresh, as it may itself be a sibling that has been merged.
    changes: dict[str, int] = {}
    inputs: list[ir.Value | None] = [group[0].node.operation.operands[1]]
    if op.name == packed.MATMUL:
        inputs += (stacked(n) if op.has(n) else None for n in range(1, packed.BIAS))
        changes["N"] = sum(sibling.width for sibling in group)
    else:
        inputs.append(build.concat([s.op.inputs[1] for s in group], 0 if op["transB"] else 1))
    if any(sibling.bias is not None for sibling in group):
        inputs.append(side_by_side([sibling.bias for sibling in group], -0.0))
    merged = graph.rebuilt(op, inputs, **changes)
    for name, neutral in _NEUTRAL.items():
        steps = [sibling.epilogue.get(name) for sibling in group]
        if any(steps):
            operands = [step and step.operand for step in steps]
            merged = build.op(name, merged, side_by_side(operands, neutral))

    start = 0
    for sibling in group:
        with sibling.node.operation.location:
            part = build.slice(merged, op.result.rank - 1, start, start + sibling.width)
        start += sibling.width
        for step in sibling.epilogue.values():
            graph.replace(step.operation.result, step.operation.operands[step.chained])
        graph.replace(sibling.node.results[0], part)
