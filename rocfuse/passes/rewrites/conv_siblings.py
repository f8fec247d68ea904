"""Convolutions of one image with one window, as a detector's heads or a block's branches are."""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence

import numpy as np

from rocfuse.dialects import constants
from rocfuse.dialects.definition import Op
from rocfuse.dialects.graph import OpNode
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.channels import VECTOR
from rocfuse.passes.rewrites.graph import RewriteGraph

Family = dict[OpNode, Op]


def conv_families(nodes: Iterable[OpNode], weights: Container[ir.Value]) -> list[Family]:
    """Each sibling must fill whole vectors, or those after it would be stored one by one."""
    families: dict[Hashable, Family] = defaultdict(dict)
    for node in nodes:
        op = node.op if node.name == "hip.conv" else None
        if op is None or op["group"] != 1 or op.perf_config is not None:
            continue
        has_weights = all(x in weights for x in op.data_inputs()[1:]) and op.types[1].size > 0
        if has_weights and op.result.shape[1] % VECTOR == 0:
            families[op.inputs[0], repr(op.attributes), op.has(3)][node] = op
    return [family for family in families.values() if len(family) > 1]


def merge_convs(graph: RewriteGraph, family: Family) -> None:
    """The slices and what follows each become the epilogue, so every branch has its own buffer."""
    build, (first, *_), ops = graph.build, family, list(family.values())
    # The image is read afresh, as it may itself be a sibling that has been merged.
    inputs = [first.operation.operands[1]]
    for number in range(1, max(len(op.data_inputs()) for op in ops)):
        inputs.append(build.concat(_stacked(ops, number), 0))
    merged, start = graph.rebuilt(ops[0], inputs), 0
    for node, op in family.items():
        with node.operation.location:
            part = build.slice(merged, 1, start, start := start + op.result.shape[1])
        graph.replace(node.results[0], part)


def _stacked(ops: Sequence[Op], number: int) -> list[ir.Value]:
    """A missing bias is -0, which keeps a zero's sign."""
    return [
        op.inputs[number]
        if op.has(number)
        else constants.create(np.full(op.result.shape[1], -0.0, op.result.dtype.numpy))
        for op in ops
    ]
