"""Extending a plan until kernels compute all that can be computed, and write every result."""

from dataclasses import replace

from rocfuse import mlir
from rocfuse.passes.fusion.graph import FusionValue, Graph
from rocfuse.passes.fusion.plan import Group, Plan, Reason


def plan_nothing(graph: Graph) -> Plan:
    return Plan((), dict.fromkeys(graph.edges(), Reason.DISABLED))


def complete(graph: Graph, plan: Plan) -> Plan:
    """Give each op that `plan` leaves out a kernel, except reshapes, which stay as aliases."""
    grouped = {node for group in plan.groups for node in group.nodes}
    rest = [n for n in graph.nodes if n.op and n not in grouped and not n.is_reshape]
    plan = replace(plan, groups=[*plan.groups, *(Group([node]) for node in rest)])
    return replace(plan, copies=_results_to_copy(graph, plan))


def _results_to_copy(graph: Graph, plan: Plan) -> list[int]:
    """Find the results that would share a buffer with an input, a weight or an earlier result."""
    if graph.terminator.name != "func.return":
        return []
    providers = plan.all_providers()
    buffer_of: dict[FusionValue, FusionValue] = {}
    for node in graph.nodes:
        if node.is_reshape and not providers.get(node):
            buffer_of[node.outputs[0]] = buffer_of.get(node.inputs[0], node.inputs[0])

    copies, returned = [], set()
    for number, value in enumerate(graph.terminator.operands):
        buffer = buffer_of.get(value, value)
        is_shared = buffer.producer is None or buffer.producer.is_source or buffer in returned
        returned.add(buffer)
        if is_shared and (tensor := mlir.describe(value.type)) and tensor.is_static:
            copies.append(number)
    return copies
