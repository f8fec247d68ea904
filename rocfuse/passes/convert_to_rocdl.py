"""`--convert-to-gpu`, and `--convert-to-rocdl`, which takes its result on to the LLVM dialect."""

from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.lowering.backends import backend_for
from rocfuse.lowering.codegen import to_llvm
from rocfuse.lowering.lower import Facts, architecture_of, lower
from rocfuse.mlir import ir
from rocfuse.passes.assign_perf_config import AssignPerfConfig
from rocfuse.passes.infra import kernels
from rocfuse.passes.infra.base import Pass
from rocfuse.passes.infra.leftovers import Leftovers


@dataclass(frozen=True)
class ConvertToGpu(Pass):
    """Replace each kernel by a gpu.module in the gpu and vector dialects, and size its launches."""

    name = "convert-to-gpu"

    arch: str | None = None
    """Replaces each kernel's `rock.arch`."""
    numerics: str = "exact"

    def rewrite(self, module: ir.Operation) -> Leftovers:
        fast = kernels.is_fast(self.numerics)
        left = AssignPerfConfig(self.arch, self.numerics).rewrite(module)
        kernels.merge_identical(module)
        dispatches = kernels.dispatches_by_kernel(module)
        for kernel in dispatch.kernels_in(module):
            ops = dispatches[dispatch.symbol(kernel)]
            facts = _insert_lowered(kernel, fast, follow_up=False)
            kernels.set_launch(ops, facts)
            if facts.has_follow_up:
                facts = _insert_lowered(kernel, fast, follow_up=True)
                kernels.set_launch(ops, facts, kernels.FOLLOW_UP)
            kernel.erase()
        return left


@dataclass(frozen=True)
class ConvertToRocdl(ConvertToGpu):
    """Replace each kernel by a gpu.module in ROCDL (NVVM for NVIDIA), and size its launches."""

    name = "convert-to-rocdl"

    def rewrite(self, module: ir.Operation) -> Leftovers:
        left = super().rewrite(module)
        for op in mlir.ops_in(mlir.body_of(module)):
            if to_llvm.is_target_ir(op) and dispatch.ARCH in op.attributes:
                with mlir.located(op.location):
                    _insert_before(op, _in_llvm_dialect(op))
                op.erase()
        return left


def _insert_lowered(kernel: ir.Operation, fast: bool, follow_up: bool) -> Facts:
    container, facts = lower(kernel, fast=fast, follow_up=follow_up)
    lowered = _insert_before(kernel, container)
    for name in (dispatch.ARCH, dispatch.PERF_CONFIG):
        lowered.attributes[name] = kernel.attributes[name]
    return facts


def _insert_before(op: ir.Operation, container: ir.Operation) -> ir.Operation:
    [lowered] = mlir.ops_in(mlir.body_of(container))
    with ir.InsertionPoint(op):
        return lowered.clone()


def _in_llvm_dialect(kernel: ir.Operation) -> ir.Operation:
    """Convert in a fresh context: MLIR aborts if these passes start while a host's are running."""

    def copy(op: ir.Operation, context: ir.Context) -> ir.Operation:
        text = op.get_asm(print_generic_op_form=True, enable_debug_info=True, use_local_scope=True)
        return ir.Module.parse(text, context).operation

    with mlir.new_context() as context, ir.Location.unknown(), mlir.native_errors():
        apart = copy(kernel, context)
        backend_for(architecture_of(kernel)).to_llvm(apart)
        to_llvm.fold_descriptors(apart)
    return copy(apart, kernel.context)
