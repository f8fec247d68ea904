"""A code generation process. It answers each Job with its code."""

import enum
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.dialects.perf_config import TiledConfig
from rocfuse.lowering.backends import backend_for
from rocfuse.lowering.backends.backend import Backend
from rocfuse.lowering.codegen.jobs import Compiled, Job
from rocfuse.lowering.codegen.to_llvm import is_target_ir
from rocfuse.lowering.lower import config_of, lower
from rocfuse.mlir import ir
from rocfuse.support.processes import collect_rarely, serve
from rocfuse.targets.architectures import architecture


class _Thrift(enum.IntEnum):
    """How hard to try to save registers. Each level includes those before it."""

    NONE = enum.auto()
    SHALLOW = enum.auto()
    """A main loop has two stages at most."""
    REORDERED = enum.auto()
    """LLVM orders instructions for the fewest registers, rather than for speed."""


def compile_job(job: Job, scratch: Path, follow_up: bool = False) -> Compiled:
    backend = backend_for(architecture(job.arch))
    compiled, spilled = _compile_one(job, backend, scratch, follow_up, _Thrift.NONE)
    # Registers are only estimated. Neither of these ways to save some changes a bit of the result.
    for thrift in (_Thrift.SHALLOW, _Thrift.REORDERED):
        if spilled > backend.harmless_scratch_bytes and (
            _has_deep_loop(job) if thrift is _Thrift.SHALLOW else backend.can_save_registers
        ):
            frugal, left = _compile_one(job, backend, scratch, follow_up, thrift)
            compiled, spilled = (frugal, left) if left < spilled else (compiled, spilled)
    if compiled.facts is not None and compiled.facts.has_follow_up:
        return replace(compiled, follow_up=compile_job(job, scratch, follow_up=True))
    return compiled


def _has_deep_loop(job: Job) -> bool:
    with mlir.new_context():
        module = ir.Module.parse(job.source).operation
        configs = [config_of(function) for function in dispatch.kernels_in(module)]
    return any(isinstance(config, TiledConfig) and config.stages > 2 for config in configs)


def _compile_one(
    job: Job, backend: Backend, scratch: Path, follow_up: bool, thrift: _Thrift
) -> tuple[Compiled, int]:
    """Return the kernel, and the number of bytes that it spills."""
    facts, target_ir = None, ""
    with mlir.new_context(), ir.Location.unknown():
        with mlir.native_errors():
            module = source = ir.Module.parse(job.source).operation
        for function in dispatch.kernels_in(source):
            module, facts = lower(
                function, fast=job.fast, follow_up=follow_up, shallow=thrift >= _Thrift.SHALLOW
            )
            target_ir = module.get_asm(print_generic_op_form=True)
        if any(map(is_target_ir, mlir.ops_in(mlir.body_of(module)))):
            backend.to_llvm(module)
        code = backend.assemble(
            module, scratch, as_text=job.assembly, saves_registers=thrift >= _Thrift.REORDERED
        )
    return Compiled(code.image, code.resources, code.cubin, facts, target_ir), code.scratch_bytes


def main(descriptor: str, scratch: Path) -> None:
    os.dup2(2, 1)
    mlir.forgo_op_classes()
    collect_rarely()
    try:
        serve(descriptor, lambda job: compile_job(job, scratch))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)  # in case the caller was killed


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
