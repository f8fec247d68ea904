"""MLIR's and LLVM's part: from a kernel in target ops to the LLVM dialect, and on to a binary."""

from pathlib import Path
from typing import Literal

from rocfuse import mlir
from rocfuse.lowering import toolchain
from rocfuse.mlir import ir, passmanager
from rocfuse.targets.architectures import Architecture


def _run(module: ir.Operation, pipeline: str) -> None:
    with mlir.native_errors():
        manager = passmanager.PassManager.parse(f"builtin.module({pipeline})", module.context)
        manager.run(module)


def tidy(module: ir.Operation) -> None:
    """LLVM would do this anyway; doing it here makes the IR readable and the simulator quick."""
    _run(module, "gpu.module(cse,loop-invariant-code-motion,cse)")


def convert(module: ir.Operation, target: Architecture) -> None:
    """To the LLVM dialect with ROCDL or NVVM. Buffers become bare pointers."""
    if target.is_amd:
        before = f"convert-math-to-rocdl{{chipset={target.name}}}"
        kernel = f"convert-gpu-to-rocdl{{chipset={target.name} use-bare-ptr-memref-call-conv=1}}"
    else:
        before = "convert-nvgpu-to-nvvm"
        kernel = "convert-gpu-to-nvvm{use-bare-ptr-memref-call-conv=1}"
        kernel += ",convert-vector-to-llvm,convert-ub-to-llvm,convert-arith-to-llvm"
    _run(module, f"{before},gpu.module(convert-scf-to-cf,{kernel},reconcile-unrealized-casts)")


def fold_descriptors(module: ir.Operation) -> None:
    """Clear away the memref descriptors that `convert` leaves, for the sake of whoever reads it."""
    _run(module, "gpu.module(canonicalize,cse)")


def serialise(
    module: ir.Operation, target: Architecture, form: Literal["bin", "isa"], scratch: Path
) -> bytes:
    """The module's one kernel as a code object or as assembly. LLVM may abort: use a worker."""
    toolkit = toolchain.rocm_tools().lay_out(scratch) if target.is_amd else toolchain.cuda_toolkit()
    _run(module, f'gpu-module-to-binary{{format={form} toolkit="{toolkit}"}}')
    [binary] = mlir.ops_in(mlir.body_of(module))
    return mlir.object_bytes(binary.attributes["objects"][0])
