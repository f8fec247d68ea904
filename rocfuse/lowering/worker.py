"""A code generation process. It reads Jobs from standard input until that closes."""

import os
import pickle
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.errors import Error
from rocfuse.lowering import binaries, to_llvm
from rocfuse.lowering.jobs import Compiled, Job
from rocfuse.lowering.lower import lower
from rocfuse.mlir import ir
from rocfuse.processes import collect_rarely
from rocfuse.targets.architectures import architecture


def compile_job(job: Job, scratch: Path, follow_up: bool = False) -> Compiled:
    compiled = _compile_one(job, scratch, follow_up)
    # The usual order of instructions uses every register that it may, and at times a few more.
    if architecture(job.arch).is_amd and _spilled_bytes(compiled):
        frugal = _compile_one(job, scratch, follow_up, saves_registers=True)
        compiled = min(compiled, frugal, key=_spilled_bytes)
    if compiled.facts is not None and compiled.facts.has_follow_up:
        return replace(compiled, follow_up=compile_job(job, scratch, follow_up=True))
    return compiled


def _spilled_bytes(compiled: Compiled) -> int:
    if compiled.resources is None:
        return binaries.scratch_bytes_in(compiled.binary)
    return compiled.resources.scratch_bytes


def _compile_one(
    job: Job, scratch: Path, follow_up: bool, *, saves_registers: bool = False
) -> Compiled:
    target, compiled = architecture(job.arch), Compiled(b"")
    with mlir.new_context(), ir.Location.unknown():
        with mlir.native_errors():
            module = source = ir.Module.parse(job.source).operation
        for function in dispatch.kernels_in(source):
            module, facts = lower(function, fast=job.fast, follow_up=follow_up)
            compiled = Compiled(
                b"", facts=facts, target_ir=module.get_asm(print_generic_op_form=True)
            )
            to_llvm.convert(module, target)
        if saves_registers:
            to_llvm.save_registers(module)
        as_text = job.assembly or not target.is_amd
        binary = to_llvm.serialise(module, target, "isa" if as_text else "bin", scratch)
    if not target.is_amd:
        cubin, resources = binaries.assemble_ptx(binary, target, scratch)
        return replace(compiled, binary=binary, resources=resources, cubin=cubin)
    inspected = None if job.assembly else binaries.inspect_code_object(binary)
    return replace(compiled, binary=binary, resources=inspected)


def main(scratch: Path) -> None:
    jobs, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    mlir.forgo_op_classes()
    collect_rarely()
    try:
        while jobs.peek(1):
            job = pickle.load(jobs)
            try:
                reply: Compiled | Error = compile_job(job, scratch)
            except Error as error:
                reply = error
            pickle.dump(reply, replies)
            replies.flush()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)  # in case the caller was killed


if __name__ == "__main__":
    main(Path(sys.argv[1]))
