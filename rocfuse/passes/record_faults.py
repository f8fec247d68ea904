"""Marks the ops whose kernels must record bad data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects import dispatch, table
from rocfuse.dialects.demands import Demand
from rocfuse.lowering.analysis.kernel_graph import KernelGraph, Member
from rocfuse.mlir import ir
from rocfuse.passes.guard_checks import is_surely_met
from rocfuse.passes.infra.base import Pass


@dataclass(frozen=True)
class RecordFaults(Pass):
    """Have the kernels of each `rocfuse.dispatch` record bad data, such as a stray index."""

    name = "record-faults"

    def rewrite(self, module: ir.Operation) -> None:
        kernels = {dispatch.symbol(kernel): kernel for kernel in dispatch.kernels_in(module)}
        functions = (x for x in dispatch.functions_in(module) if not dispatch.is_kernel(x))
        calls = [op for x in functions for op in mlir.ops_within(x) if dispatch.is_dispatch(op)]
        plain = {dispatch.callee(op) for op in calls if op.name == dispatch.HIP_EP_DISPATCH}
        able = {name: kernel for name, kernel in kernels.items() if _may_check(kernel)}
        for kernel in able.values():
            dispatch.remove_checks(kernel)
        graphs = {
            name: KernelGraph.of(kernel) for name, kernel in able.items() if name not in plain
        }
        for call in calls:
            for (name, _), passed in zip(dispatch.choices(call), dispatch.inputs_by_choice(call)):
                if name and name in graphs:
                    _mark(graphs[name], passed)
        # A kernel that two dispatches share may have been marked for either.
        for call in calls:
            own = [graphs[name] for name, _ in dispatch.variants(call) if name in graphs]
            if any(x.check is not None for graph in own for x in graph.members):
                call.attributes[dispatch.CHECKS] = ir.ArrayAttr.get(list(_described(own[-1])))
            elif dispatch.CHECKS in call.attributes and dispatch.callee(call) in kernels:
                del call.attributes[dispatch.CHECKS]


def _may_check(kernel: ir.Operation) -> bool:
    rows = (table.TABLE.get(op.name) for op in mlir.ops_within(kernel))
    return any(row and row.demand for row in rows)


def _demands(graph: KernelGraph) -> list[tuple[Member, Demand]]:
    return [(member, demand) for member in graph.members if (demand := member.op.demand)]


def _mark(graph: KernelGraph, passed: Sequence[ir.Value]) -> None:
    """Numbers the ops that may fail. All of a dispatch's variants give an op the same number."""
    outside = dict(zip(graph.arguments, passed))
    for number, (member, demand) in enumerate(_demands(graph)):
        given = member.op.inputs[demand.input]
        if not is_surely_met(demand, outside.get(given, given)):
            member.operation.attributes[dispatch.FAULT_WORD] = mlir.i64(number)


def _described(graph: KernelGraph) -> Iterator[ir.Attribute]:
    for member, demand in _demands(graph):
        where = mlir.place(member.operation.location, mlir.portable) or member.op.name
        texts = {"where": where, "complaint": demand.complaint}
        yield ir.DictAttr.get({key: ir.StringAttr.get(text) for key, text in texts.items()})
