"""Rewrites for a kernel that a host has outlined, whose arguments and one launch are fixed."""

import math

import numpy as np

from rocfuse import mlir
from rocfuse.dialects import constants
from rocfuse.dialects.builder import Builder
from rocfuse.dialects.definition import Kind, Op
from rocfuse.dialects.graph import OpNode, fixed_contents
from rocfuse.dialects.ops.contractions import QUANTIZED_MATMUL, SCALE
from rocfuse.frontends.hip import expansions
from rocfuse.frontends.vocabulary.emission import argument_like, emit
from rocfuse.frontends.vocabulary.operations import cast, pad, reduce, reshape, transpose, unsqueeze
from rocfuse.frontends.vocabulary.tensors import Tensor
from rocfuse.lowering.analysis.kernel_graph import LONGEST_SERIAL_ROW
from rocfuse.mlir import ir
from rocfuse.passes.expand import replace_by_expansion
from rocfuse.passes.infra import leftovers
from rocfuse.passes.rewrites import activations, arithmetic, layout, norms
from rocfuse.passes.rewrites.attention import masks, operands, recognition, scores
from rocfuse.passes.rewrites.driver import apply_rules, rules_in
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.types.arrays import compact
from rocfuse.types.datatypes import Array, DType
from rocfuse.types.extents.symbolic import symbols_in

LONGEST_INNER_SUM = 128
"""An inner product is summed again for each tile that reads it. hip-ep chains none longer."""
LARGEST_TABLE = 64
"""A kernel has no data of its own, so it picks an element of a table by comparisons."""

# The other rules of `--simplify` pay only where weights are packed, or add launches.
_RULES = rules_in(arithmetic, layout, norms, activations, scores, recognition, operands, masks)
_MATMULS = ("hip.matmul", "hip.gemm", QUANTIZED_MATMUL)


def make_one_launch(graph: RewriteGraph) -> None:
    for node in graph.nodes():
        if node.name in expansions.RULES:
            replace_by_expansion(graph, node, expansions.expansion(node.operation))
    apply_rules(graph, _RULES)
    products = [x for x in graph.remove_dead_code() if x.op and x.op.kind is Kind.CONTRACTION]
    for node in products[:-1]:
        _sum_in_each_thread(graph, node)
    for node in graph.remove_dead_code():
        if node.is_constant:
            _write_out_table(graph, node)
    graph.remove_dead_code()


def _sum_in_each_thread(graph: RewriteGraph, node: OpNode) -> None:
    """Only one product can use the matrix units. The others become part of its operands."""
    op = node.op
    assert op is not None
    if op.name not in _MATMULS:
        raise leftovers.at(node.operation, "cannot share a kernel with a later contraction")
    length = op.types[0].shape[-2 if op["transA"] else -1]
    if symbols_in(length) or length > LONGEST_INNER_SUM:
        limit = f"before another contraction in its kernel, it can sum {LONGEST_INNER_SUM}"
        raise leftovers.at(node.operation, f"sums {length} products; {limit}")
    arguments = {argument_like(x): x for x in op.data_inputs()}
    with graph.before(node):
        [value] = emit(graph.build, arguments, [_product(op, *arguments)])
    graph.replace(node.results[0], value)
    graph.erase(node)


def _product(op: Op, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    def with_sum_last(x: Tensor, is_there: bool) -> Tensor:
        order = range(x.rank) if is_there else (*range(x.rank - 2), x.rank - 1, x.rank - 2)
        return cast(transpose(x, order), op.result.dtype.summed)

    rows, columns = with_sum_last(a, not op["transA"]), with_sum_last(b, op["transB"])
    y = _serial_sum(unsqueeze(rows, -2) * unsqueeze(columns, -3))
    if (factor := op.attributes.get("alpha", op.attributes.get(SCALE, 1))) != 1:
        y *= factor
    if c is not None and op["beta"] != 0:
        y += cast(c, y.dtype) * op["beta"]
    return cast(y, op.result.dtype)


def _serial_sum(terms: Tensor) -> Tensor:
    """Sum the last axis in runs that are so short that threads do not share them."""
    *outer, length = terms.shape
    while length > LONGEST_SERIAL_ROW:
        runs = math.ceil(length / LONGEST_SERIAL_ROW)
        run = math.ceil(length / runs)
        terms = reshape(pad(terms, len(outer), 0, runs * run - length), (*outer, runs, run))
        terms, length = reduce("sum", terms, [-1], keep=False), runs
    return reduce("sum", terms, [-1], keep=False)


def _write_out_table(graph: RewriteGraph, node: OpNode) -> None:
    """Compute a constant that is not one inline number."""
    [old] = node.results
    table = fixed_contents(old)
    readers = [user for user in graph.users(old) if not user.op or old in user.op.data_inputs()]
    if table is None or table.size == 0 or node.is_literal or not readers:
        return
    dtype, stored = mlir.type_of(old).dtype, compact(table)
    if node.number is not None:
        stored = stored.ravel()[:1].reshape(())
    with graph.before(node):
        if (flat := _computed(graph.build, stored.ravel(), dtype)) is None:
            complaint = f"the kernel needs a table of {stored.size} numbers"
            raise mlir.error_at(old.location, f"{complaint}, and can hold {LARGEST_TABLE}")
        new = graph.build.expand(graph.build.reshape(flat, stored.shape), table.shape)
    for reader in readers:
        op, slots = reader.op, reader.operation.operands
        given = [n for n in range(len(op.inputs)) if op.has(n)] if op else range(len(slots))
        for slot, number in enumerate(given, int(bool(op and op.definition.has_context))):
            if slots[slot] == old and not (op and op.is_static_input(number)):
                slots[slot] = new
        reader.forget_view()


def _computed(build: Builder, numbers: Array, dtype: DType) -> ir.Value | None:
    if dtype in (DType.I32, DType.I64):
        steps = np.diff(numbers.astype(object))
        if numbers.size > 2 and len(set(steps)) == 1 and steps[0]:
            return build.iota(numbers.size, int(numbers[0]), steps[0], dtype)
    if numbers.size > LARGEST_TABLE:
        return None
    return build.concat([constants.create(x, dtype=dtype) for x in numbers.reshape(-1, 1)], 0)
