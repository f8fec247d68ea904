"""MLIR's and LLVM's part: from a kernel in target ops to the LLVM dialect, and on to a binary."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from rocfuse import mlir
from rocfuse.mlir import ir, passmanager


def _run(module: ir.Operation, pipeline: str) -> None:
    with mlir.native_errors():
        manager = passmanager.PassManager.parse(f"builtin.module({pipeline})", module.context)
        manager.run(module)


def tidy(module: ir.Operation) -> None:
    """Run CSE and hoisting early, to make the IR readable and the simulator quick."""
    _run(module, "gpu.module(cse,loop-invariant-code-motion,cse)")


def convert(module: ir.Operation, before: str, kernel: str) -> None:
    """Run a back end's passes: those `before` on the module, and then those for its kernel."""
    _run(module, f"{before},gpu.module(convert-scf-to-cf,{kernel},reconcile-unrealized-casts)")


def is_target_ir(op: ir.Operation) -> bool:
    """Whether the op is a `gpu.module` that has yet to be converted to the LLVM dialect."""
    inside = mlir.ops_in(mlir.body_of(op)) if op.name == "gpu.module" else []
    return any(x.name == "gpu.func" for x in inside)


def declarations(module: ir.Operation) -> list[ir.Operation]:
    """The functions and globals of its `gpu.module`s."""
    gpu_modules = mlir.ops_in(mlir.body_of(module))
    return [op for gpu_module in gpu_modules for op in mlir.ops_in(mlir.body_of(gpu_module))]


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


def serialise(module: ir.Operation, form: Literal["bin", "isa"], toolkit: Path) -> bytes:
    """The module's one kernel as a code object or as assembly."""
    # A pipeline's text has no way to escape the quotes and braces that a path may hold.
    with _working_in(toolkit):
        _run(module, f"gpu-module-to-binary{{format={form} toolkit=.}}")
    [binary] = mlir.ops_in(mlir.body_of(module))
    return mlir.object_bytes(binary.attributes["objects"][0])
