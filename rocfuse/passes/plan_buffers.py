"""`--plan-buffers`: buffers that are never in use together share the workspace."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from rocfuse import mlir
from rocfuse.dialects import dispatch, host
from rocfuse.mlir import ir
from rocfuse.passes.infra.base import Pass
from rocfuse.passes.infra.leftovers import Leftovers
from rocfuse.runtime.format.lifetimes import Span, stacked
from rocfuse.runtime.shapes.workspace import Lifetime, plan_workspace


@dataclass(frozen=True)
class PlanBuffers(Pass):
    """Give each buffer of a host program its role, and its place in the workspace."""

    name: ClassVar[str] = "plan-buffers"

    functions: tuple[str, ...] = ()
    overlapping: bool = False
    """Keep each buffer for one more dispatch, so that a dispatch may start before the last ends."""

    def rewrite(self, module: ir.Operation) -> Leftovers:
        left = []
        for function in dispatch.chosen_functions(module, self.functions):
            if host.is_host_program(function):
                _plan(function, int(self.overlapping))
            else:
                complaint = f"'{dispatch.symbol(function)}' needs --convert-to-host first"
                left.append(mlir.error_at(function.location, complaint))
        return left


def _plan(function: ir.Operation, lag: int) -> None:
    """The workspace may move between stages, so it holds only what one stage alone uses."""
    *ops, terminator = mlir.ops_in(mlir.body_of(function))
    roles: dict[ir.Value, str] = {}
    stages = [(op, _spans_in(op)) for op in ops if op.name == host.STAGE]
    for _, spans in stages:
        roles |= {x: "carried" if x in roles else "workspace" for x in spans}
    waits = (op for op in ops if op.name in host.DEFINES_SYMBOLS)
    roles |= {host.storage_of(x): "carried" for op in waits for x in op.operands}
    returned = "carried" if dispatch.is_body(function) else "output"
    roles |= {host.storage_of(x): returned for x in terminator.operands}
    for op in (op for op in ops if op.name == host.BUFFER and op.result in roles):
        op.attributes[host.ROLE] = ir.StringAttr.get(roles[op.result])
    for stage, spans in stages:
        _stack(stage, {x: span for x, span in spans.items() if roles[x] == "workspace"}, lag)


def _spans_in(stage: ir.Operation) -> dict[ir.Value, Span]:
    spans: dict[ir.Value, Span] = {}
    for number, select in enumerate(mlir.own_ops(stage)):
        for value in dict.fromkeys(x for op in mlir.ops_within(select) for x in op.operands):
            if (source := mlir.defining_op(value)) is not None and source.name == host.BUFFER:
                spans[value] = spans.get(value, (number,))[0], number
    return spans


def _stack(stage: ir.Operation, spans: Mapping[ir.Value, Span], lag: int) -> None:
    """Pack the buffers at their typical sizes. At any other sizes they keep that order."""
    kept = {x: (first, last + lag) for x, (first, last) in spans.items()}
    lifetimes = {x: Lifetime(mlir.type_of(x).typical.bytes, *span) for x, span in kept.items()}
    offsets, _ = plan_workspace(lifetimes)
    order = sorted(spans, key=lambda x: (offsets[x], lifetimes[x].bytes))
    placed: dict[ir.Value, ir.Value] = {}
    with ir.InsertionPoint(stage), stage.location:
        in_use, lingering = (stacked({x: each[x] for x in order}) for each in (spans, kept))
        for old in order:
            beneath = dict.fromkeys((*in_use[old], *lingering[old]))
            role = {host.ROLE: old.owner.attributes[host.ROLE]}
            placed[old] = mlir.create(host.BUFFER, [placed[x] for x in beneath], old.type, **role)
    for old, new in placed.items():
        old.replace_all_uses_with(new)
    for old in placed:
        old.owner.erase()
