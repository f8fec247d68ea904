"""`--choose-recurrence`, and what a report says of the choice."""

from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.dialects.ops import recurrences
from rocfuse.dialects.ops.recurrences import recurrence_of
from rocfuse.dialects.perf_config import RecurrenceConfig
from rocfuse.explain.records import RecurrencePath
from rocfuse.lowering.analysis.kernel_graph import KernelGraph, Member
from rocfuse.lowering.families.recurrence.defaults import (
    per_step_config,
    recurrence_config,
    why_per_step,
)
from rocfuse.lowering.families.recurrence.division import Partition
from rocfuse.lowering.lower import architecture_of
from rocfuse.mlir import ir
from rocfuse.passes.infra.base import Pass
from rocfuse.passes.infra.leftovers import Leftovers, computing_in, refusal
from rocfuse.support.choices import RECURRENCES, require_choice
from rocfuse.targets.architectures import Architecture


@dataclass(frozen=True)
class ChooseRecurrence(Pass):
    """Make each recurrent kernel that has no perf_config one launch, or one for each step."""

    name = "choose-recurrence"

    path: str = "auto"
    """`fused`, `per-step`, or `auto` to leave the choice to `--assign-perf-config`."""

    def __post_init__(self) -> None:
        require_choice("recurrence path", self.path, RECURRENCES)

    def rewrite(self, module: ir.Operation) -> Leftovers:
        if self.path == "auto":
            return []
        for kernel in dispatch.kernels_in(module):
            with mlir.located(kernel.location):
                member = KernelGraph.of(kernel).recurrence
                has_config = dispatch.PERF_CONFIG in kernel.attributes
                if member is not None and not has_config and member.op.perf_config is None:
                    config = self._config(member, architecture_of(kernel))
                    kernel.attributes[dispatch.PERF_CONFIG] = ir.StringAttr.get(config)
        names = {row.name for row in recurrences.ROWS}
        ops = computing_in(module, ())
        return [refusal(op, "is in no kernel; run --fuse first") for op in ops if op.name in names]

    def _config(self, member: Member, target: Architecture) -> str:
        space = recurrence_of(member.op)
        if self.path == "per-step":
            return str(per_step_config(space, target))
        if reason := why_per_step(space, target):
            message = f"'{member.op.name}' op cannot be one launch: {reason}"
            raise mlir.error_at(member.operation.location, message)
        return str(recurrence_config(space, target))


def per_step_twin(kernel: ir.Operation) -> ir.Operation:
    """A copy of a recurrent kernel that is launched for each step, and gives the same bits."""
    member = KernelGraph.of(kernel).recurrence
    assert member is not None
    config = per_step_config(recurrence_of(member.op), architecture_of(kernel))
    taken = set(map(dispatch.symbol, dispatch.functions_in(kernel.parent)))
    twin = dispatch.clone_kernel(kernel, f"{dispatch.symbol(kernel)}_per_step", taken)
    twin.attributes[dispatch.PERF_CONFIG] = ir.StringAttr.get(str(config))
    return twin


def recurrence_path(op: str, kernel: ir.Operation, config: RecurrenceConfig) -> RecurrencePath:
    member, name = KernelGraph.of(kernel).recurrence, dispatch.symbol(kernel)
    assert member is not None
    space = recurrence_of(member.op)
    if not config.per_step:
        turns = Partition(space, config, architecture_of(kernel)).turns
        return RecurrencePath(op, name, "fused", None, turns * space.time.extent * space.products)
    reason = why_per_step(space, architecture_of(kernel))
    asked = "the recurrence option or its perf_config asks for that"
    return RecurrencePath(op, name, "per-step", reason or asked, 0)
