"""Brings the kernels that a host has outlined into the form that the lowering takes."""

from contextlib import suppress
from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects import builder, dispatch, table
from rocfuse.dialects.definition import Kind
from rocfuse.dialects.syntax.unknown import is_opaque
from rocfuse.frontends.hip import expansions
from rocfuse.frontends.sources import convert_foreign, has_tosa
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.analysis.prologue import prologue_of
from rocfuse.mlir import ir
from rocfuse.passes.infra import leftovers
from rocfuse.passes.infra.base import Pass
from rocfuse.passes.infra.leftovers import Leftovers
from rocfuse.support.errors import Error, together

_CONTRACTIONS = frozenset(name for name, x in table.TABLE.items() if x.kind is Kind.CONTRACTION)


@dataclass(frozen=True)
class LegalizeKernels(Pass):
    """Write each kernel's TOSA ops, compound hip ops and chained products as ops of the table."""

    name = "legalize-kernels"

    def rewrite(self, module: ir.Operation) -> Leftovers:
        left: list[Error] = []
        errors: list[Error] = []
        for kernel in dispatch.kernels_in(module):
            try:
                with mlir.located(kernel.location):
                    left += legalize(kernel)
            except Error as error:
                errors += error.parts or [error]
        if errors:
            raise together(errors)
        return left


def legalize(kernel: ir.Operation) -> Leftovers:
    """A kernel that needs none of this stays as it is, and so keeps its tuning."""
    ops = mlir.own_ops(kernel)
    left = _adopt_config_of_anchor(kernel, ops)
    for op in ops:
        # Even unused, such an op may have effects.
        if is_opaque(op) and op.name not in expansions.RULES:
            raise leftovers.refusal(op, "is not supported")
    is_compound = any(op.name in expansions.RULES for op in ops)
    is_chained = sum(op.name in _CONTRACTIONS for op in ops) > 1 and not _has_prologue(kernel)
    if len(kernel.regions[0].blocks) == 1 and (is_compound or is_chained or has_tosa(kernel)):
        # The rewrites are slow to import, and rocfuse's own kernels never need them.
        from rocfuse.passes.rewrites.graph import RewriteGraph
        from rocfuse.passes.rewrites.in_kernels import make_one_launch

        convert_foreign(kernel, {})
        with builder.building_in(mlir.body_of(kernel)) as build:
            make_one_launch(RewriteGraph(mlir.body_of(kernel), build.context))
    return left


def _has_prologue(kernel: ir.Operation) -> bool:
    """Whether it is a small product in front of another, which needs no rewrite to be lowered."""
    with suppress(Error):
        return prologue_of(KernelGraph.of(kernel)) is not None
    return False


def _adopt_config_of_anchor(kernel: ir.Operation, ops: list[ir.Operation]) -> Leftovers:
    """A config written on an op, as rocMLIR has it, is the config of the op's kernel."""
    key = dispatch.PERF_CONFIG
    asking = [op for op in ops if key in op.attributes]
    if asking and key not in kernel.attributes:
        kernel.attributes[key] = asking[0].attributes[key]
    overruled = (op for op in asking if op.attributes[key] != kernel.attributes[key])
    return [leftovers.at(op, f"has a {key}, but its kernel has another") for op in overruled]
