"""What a select discards, such as the untaken branch of an If, is no fault."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rocfuse import mlir
from rocfuse.dialects import constants, dispatch, table
from rocfuse.dialects.definition import Kind, Op
from rocfuse.dialects.demands import Demand
from rocfuse.dialects.graph import OpNode, fixed_contents
from rocfuse.dialects.ops.gathers import index_axes
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.graph import GraphPass, RewriteGraph
from rocfuse.support.traversal import bottom_up
from rocfuse.types.datatypes import Array, Shape
from rocfuse.types.extents.symbolic import possibly


class _Condition(NamedTuple):
    """A tensor's elements are of use only where `value` is `holds`."""

    value: ir.Value
    holds: bool
    shape: Shape
    """The shape in which `value` broadcasts to that tensor, without leading axes of 1."""


_Guard = tuple[_Condition, ...]
"""All the conditions apply. With none, every element may be used."""


@dataclass(frozen=True)
class GuardChecks(GraphPass):
    """Spare the elements that a `hip.where` discards from checks, and refuse bad constants."""

    name = "guard-checks"

    def rewrite_graph(self, graph: RewriteGraph) -> None:
        nodes = graph.nodes()
        rows = (node for node in nodes if node.name in table.TABLE)
        demands = {
            node: demand
            for node in rows
            if table.TABLE[node.name].demand and node.op and (demand := node.op.demand)
            if not is_surely_met(demand, node.op.inputs[demand.input])
        }
        guards = _guards(nodes) if demands else {}
        for node, demand in demands.items():
            if node not in guards or node.op is None or node.op.result.size == 0:
                continue
            # A divisor can be broadcast as far as the condition needs. Indices keep their shape.
            op, guard = node.op, guards[node]
            if demand.ranges:
                guard = _passed_on(guard, op, demand.input)
            if guard:
                _spare(graph, node, demand, guard)
                continue
            # A branch or a loop body may never run, so a bad constant in it is left to the run.
            values = (
                None if dispatch.is_body(graph.block.owner) else _fixed(op.inputs[demand.input])
            )
            if values is not None and (complaint := demand.objection(values)):
                raise mlir.error_at(node.operation.location, complaint)


def _guards(nodes: Sequence[OpNode]) -> dict[OpNode, _Guard]:
    """Find, for each op that is used, the conditions that all of its uses have in common."""
    guards: dict[OpNode, _Guard] = {}
    wanted: dict[ir.Value, _Guard] = {}
    for node in reversed(nodes):
        op, uses = node.op, [wanted[x] for x in node.results if x in wanted]
        if op is None:
            inner = mlir.ops_within(node.operation) if len(node.operation.regions) else []
            wanted.update((x, ()) for one in (node.operation, *inner) for x in one.operands)
        elif uses:
            guards[node] = _common(uses)
            for number, value in enumerate(op.inputs):
                if value is not None and not op.is_static_input(number):
                    guard = _passed_on(guards[node], op, number)
                    wanted[value] = _common([guard, wanted.get(value, guard)])
    return guards


def _common(guards: Sequence[_Guard]) -> _Guard:
    return tuple(x for x in guards[0] if all(x in other for other in guards[1:]))


def _passed_on(guard: _Guard, op: Op, number: int) -> _Guard:
    """What is left of the guard of an op's result, as a guard of one of its inputs."""
    if op.name == "hip.where" and number > 0:
        guard += (_Condition(op.inputs[0], number == 1, _trimmed(op.types[0].shape)),)
    shapes = ((x, _shape_at_input(x.shape, op, number)) for x in dict.fromkeys(guard))
    return tuple(x._replace(shape=_trimmed(shape)) for x, shape in shapes if shape is not None)


def _shape_at_input(shape: Shape, op: Op, number: int) -> Shape | None:
    """Return None if the condition may differ between the results that one element goes into."""
    if not shape:
        return shape  # the condition of an If, which holds for a whole tensor
    given = op.types[number].shape
    if op.kind is Kind.POINTWISE:
        fits = len(shape) <= len(given) and all(
            n in (1, m) for n, m in zip(reversed(shape), reversed(given))
        )
        return shape if fits else None
    if op.definition.is_reshape:
        return given if math.prod(shape) == op.result.size else None
    if number == 1 and (axes := index_axes(op)) is not None:
        own = ((1,) * (op.result.rank - len(shape)) + shape)[axes]
        fits = math.prod(own) == math.prod(shape)
        return own + (1,) * (len(given) - len(own)) if fits else None
    return None


def _trimmed(shape: Shape) -> Shape:
    return next((shape[axis:] for axis, extent in enumerate(shape) if possibly(extent != 1)), ())


def _spare(graph: RewriteGraph, node: OpNode, demand: Demand, guard: _Guard) -> None:
    """Gives the op a harmless value wherever its result is of no use."""
    assert node.op is not None
    build, given = graph.build, node.op.inputs[demand.input]
    spared = given
    with graph.before(node):
        for condition in guard:
            if _bring_before(graph, condition.value, node):
                harmless = build.scalar(demand.harmless, mlir.type_of(given).dtype)
                arms = (spared, harmless) if condition.holds else (harmless, spared)
                test = build.reshape(condition.value, condition.shape)
                spared = build.op("hip.where", test, *arms)
    present = sum(node.op.has(number) for number in range(demand.input))
    node.operation.operands[1 + present] = spared
    node.forget_view()


def _bring_before(graph: RewriteGraph, value: ir.Value, node: OpNode) -> bool:
    """Moves the ops that compute `value` ahead of `node`, unless one must keep its place."""

    def later(values: Sequence[ir.Value]) -> list[OpNode]:
        return [x for x in graph.sources(values) if node.operation.is_before_in_block(x.operation)]

    moved = list(bottom_up(later([value]), lambda x: later(list(x.operation.operands))))
    if not all(x.op or x.is_constant or x.is_empty for x in moved):
        return False
    for x in moved:
        x.operation.move_before(node.operation)
    return True


def is_surely_met(demand: Demand, value: ir.Value) -> bool:
    return (values := _fixed(value)) is not None and demand.is_met(values)


def _fixed(value: ir.Value) -> Array | None:
    """The elements of a constant that cannot be bound anew, or of expressions over the symbols."""
    op, shape = mlir.defining_op(value), mlir.type_of(value).shape
    if op is not None and op.name == constants.EXTENTS:
        return np.array(table.view(op)["values"], object).reshape(shape)
    return fixed_contents(value)
