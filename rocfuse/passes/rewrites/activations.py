"""Recognises softmax and GELU where they are spelled out op by op."""

import math
from collections import defaultdict
from itertools import product

from rocfuse import mlir
from rocfuse.dialects import table
from rocfuse.dialects.definition import Op, Trait
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.driver import rule
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.passes.rewrites.matching import as_power, either_order, is_close, reduced
from rocfuse.types.datatypes import DType


@rule("hip.div", "hip.mul")
def softmax(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """exp(x) / sum(exp(x)) along one axis."""
    for weights, divisor in either_order(op):
        exp = graph.producer(weights, "hip.exp")
        if exp is None or exp.result != op.result:
            continue
        base, exponent = as_power(graph, divisor)
        total = reduced(graph, base, "hip.reduce_sum")
        if total is None or exponent != (1 if op.name == "hip.div" else -1):
            continue
        if total.of != weights or len(total.rows.axes) != 1 or not total.lines_up(divisor):
            continue
        x, [axis] = exp.inputs[0], total.rows.axes
        if axis == op.result.rank - 1:
            return graph.build.op("hip.miopen.softmax", x)
        return graph.build.op("rocfuse.softmax", x, axis=axis)
    return None


@rule(*table.names_with(Trait.SOFTMAX))
def softmax_without_shift(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """Drop a subtraction of the row's maximum, since softmax does that itself."""
    shifted = graph.producer(op.inputs[0], "hip.sub")
    if shifted is None or shifted.types[0] != op.result:
        return None
    x, shift = shifted.inputs
    peak, axis = reduced(graph, shift, "hip.reduce_max"), op.attributes.get("axis", -1)
    if peak and (peak.of, peak.rows.axes) == (x, (axis % op.result.rank,)) and peak.lines_up(shift):
        return graph.rebuilt(op, [x])
    return None


Polynomial = dict[tuple[int, int], float]
"""The coefficient of each x^i * s^j, where s is GELU's erf or tanh."""

_GELU: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_ARGUMENTS: dict[str, Polynomial] = {
    "hip.erf": {(1, 0): math.sqrt(0.5)},
    "hip.tanh": {(1, 0): math.sqrt(2 / math.pi), (3, 0): math.sqrt(2 / math.pi) * 0.044715},
}
_POLYNOMIAL_OPS = ("hip.add", "hip.mul", "hip.div", "hip.pow")
_OUTER_DEPTH, _ARGUMENT_DEPTH = 3, 5


@rule("hip.mul", "hip.div", "hip.add")
def gelu(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """Both parts of the formula are compared as polynomials, so any order and grouping matches."""
    near = _operands_within(graph, op, _OUTER_DEPTH)
    for s in near:
        curve = graph.producer(s, *_ARGUMENTS)
        if curve is None or curve.result != op.result:
            continue
        for x in near:
            if x == s or x.type != s.type:
                continue
            argument = _polynomial(graph, curve.inputs[0], {x: (1, 0)}, _ARGUMENT_DEPTH)
            if not _matches(argument, _ARGUMENTS[curve.name], op.result.dtype):
                continue
            whole = _expanded(graph, op, {x: (1, 0), s: (0, 1)}, _OUTER_DEPTH)
            if _matches(whole, _GELU, op.result.dtype) and mlir.type_of(x) == op.result:
                approximate = "tanh" if curve.name == "hip.tanh" else "none"
                return graph.build.op("hip.gelu", x, approximate=approximate)
    return None


def _operands_within(graph: RewriteGraph, op: Op, depth: int) -> list[ir.Value]:
    level = list(op.inputs)
    found = dict.fromkeys(level)
    for _ in range(depth - 1):
        producers = [graph.producer(x, *_POLYNOMIAL_OPS) for x in level]
        level = [x for producer in producers if producer for x in producer.inputs]
        found.update(dict.fromkeys(level))
    return list(found)


def _polynomial(
    graph: RewriteGraph, value: ir.Value, variables: dict[ir.Value, tuple[int, int]], depth: int
) -> Polynomial | None:
    if value in variables:
        return {variables[value]: 1.0}
    if (number := graph.number(value)) is not None:
        return {(0, 0): number}
    op = graph.producer(value, *_POLYNOMIAL_OPS)
    return _expanded(graph, op, variables, depth) if op and depth else None


def _expanded(
    graph: RewriteGraph, op: Op, variables: dict[ir.Value, tuple[int, int]], depth: int
) -> Polynomial | None:
    operands = []
    for x in op.inputs:
        if (operand := _polynomial(graph, x, variables, depth - 1)) is None:
            return None
        operands.append(operand)
    a, b = operands[0], operands[-1]
    match op.name:
        case "hip.add":
            return {powers: a.get(powers, 0) + b.get(powers, 0) for powers in a | b}
        case "hip.mul":
            return _times(a, b)
        case "hip.div" if list(b) == [(0, 0)] and b[0, 0]:
            return _times(a, {(0, 0): 1 / b[0, 0]})
        case "hip.pow" if op["exponent"] in (2, 3) and len(a) == 1:
            return _times(a, a if op["exponent"] == 2 else _times(a, a))
    return None


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for ((i, j), first), ((k, m), second) in product(a.items(), b.items()):
        result[i + k, j + m] += first * second
    return dict(result)


def _matches(found: Polynomial | None, wanted: Polynomial, dtype: DType) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(is_close(found[powers], wanted[powers], dtype) for powers in wanted)
