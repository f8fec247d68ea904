"""MLIR's and LLVM's part: from a kernel in target ops to the LLVM dialect, and on to a binary."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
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
    for gpu_module in mlir.ops_in(mlir.body_of(module)):
        for op in mlir.ops_in(mlir.body_of(gpu_module)):
            if op.name == "llvm.mlir.global" and "dynamic_shmem" in op.attributes["sym_name"].value:
                # MLIR declares dynamic LDS as one static byte, which nothing aligns.
                op.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<external>", op.context)
                op.attributes["alignment"] = ir.Attribute.parse("128 : i64", op.context)


def save_registers(module: ir.Operation) -> None:
    """Have AMD's back end order instructions for the fewest registers, rather than for speed."""
    strategy = '[["amdgpu-sched-strategy", "iterative-minreg"]]'
    for gpu_module in mlir.ops_in(mlir.body_of(module)):
        for op in mlir.ops_in(mlir.body_of(gpu_module)):
            if "rocdl.kernel" in op.attributes:
                op.attributes["passthrough"] = ir.Attribute.parse(strategy, op.context)


def fold_descriptors(module: ir.Operation) -> None:
    """Clear away the memref descriptors that `convert` leaves, for the sake of whoever reads it."""
    _run(module, "gpu.module(canonicalize,cse)")


@contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    """Unlike `contextlib.chdir`, this works when the current folder has been deleted."""
    previous = os.open(".", os.O_PATH)
    try:
        os.chdir(folder)
        yield
    finally:
        os.fchdir(previous)
        os.close(previous)


def serialise(
    module: ir.Operation, target: Architecture, form: Literal["bin", "isa"], scratch: Path
) -> bytes:
    """The module's one kernel as a code object or as assembly. LLVM may abort: use a worker."""
    toolkit = toolchain.rocm_tools().lay_out(scratch) if target.is_amd else toolchain.cuda_toolkit()
    # A pipeline's text has no way to escape the quotes and braces that a path may hold.
    with _working_in(toolkit):
        _run(module, f"gpu-module-to-binary{{format={form} toolkit=.}}")
    [binary] = mlir.ops_in(mlir.body_of(module))
    return mlir.object_bytes(binary.attributes["objects"][0])
