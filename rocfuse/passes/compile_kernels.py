"""Compiles kernels, and puts their binaries where they are launched."""

from collections.abc import Container
from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.lowering.codegen.jobs import Compiled
from rocfuse.lowering.lower import follow_up_name
from rocfuse.mlir import ir
from rocfuse.passes.assign_perf_config import AssignPerfConfig
from rocfuse.passes.infra import kernels
from rocfuse.passes.infra.base import Pass
from rocfuse.passes.infra.leftovers import Leftovers
from rocfuse.passes.infra.refusals import refusals, set_aside
from rocfuse.storage.cache import Cache
from rocfuse.support.errors import Error

_BINARY = "kernel_binary"


@dataclass(frozen=True)
class CompileKernels(Pass):
    """Embed each kernel's code object in its dispatches, and delete the kernel."""

    name = "compile-kernels"

    arch: str | None = None
    """Replaces each kernel's `rock.arch`."""
    numerics: str = "exact"
    assembly: bool = False
    """Embed assembly text instead, to read or to test."""
    cache: bool = True
    """Whether to read and write the kernel cache."""
    fallback: bool = False
    """Leave a host's kernel that cannot be compiled as it is, with the reason, rather than fail."""

    def rewrite(self, module: ir.Operation) -> Leftovers:
        with Cache() as cache:
            return self._compile_what_fits(module, cache if self.cache else None)

    def _compile_what_fits(self, module: ir.Operation, cache: Cache | None) -> Leftovers:
        if not self.fallback:
            return self._compile(module, cache)
        prepare = AssignPerfConfig(self.arch, self.numerics).rewrite
        refused = refusals(module, prepare, kernels.is_fast(self.numerics), cache)
        with set_aside(module, refused):
            left = self._compile(module, cache, refused)
        reasons = (
            Error(f"kernel '{k}' is refused: {x.message}", x.where) for k, x in refused.items()
        )
        return [*reasons, *left]

    def _compile(
        self, module: ir.Operation, cache: Cache | None, refused: Container[str] = ()
    ) -> Leftovers:
        fast = kernels.is_fast(self.numerics)
        assignment = AssignPerfConfig(self.arch, self.numerics).run_and_explain(module, cache)
        kernels.merge_identical(module)
        calls = kernels.dispatches_by_kernel(module)
        dispatches = {name: ops for name, ops in calls.items() if name not in refused}
        # A host may send its kernels without their callers. Each then carries its own binary.
        are_alone = not calls and all(map(dispatch.is_kernel, dispatch.functions_in(module)))
        if are_alone:
            dispatches = {dispatch.symbol(x): [x] for x in dispatch.kernels_in(module)}
        firsts = {follow_up_name(name): name for name in dispatches}
        lowered = {*dispatches, *firsts}
        # A kernel that nothing dispatches has nowhere to be embedded, so it stays.
        wanted = [
            op
            for op in mlir.ops_in(mlir.body_of(module))
            if (dispatch.is_kernel(op) and dispatch.symbol(op) in dispatches)
            or (op.name == "gpu.module" and dispatch.symbol(op) in lowered)
        ]
        _require_kernels(wanted, dispatches)
        results = kernels.compile_all(wanted, fast=fast, assembly=self.assembly, cache=cache)
        for kernel, compiled in zip(wanted, results):
            name = dispatch.symbol(kernel)
            if name in dispatches:
                _embed(dispatches[name], compiled, "")
            else:
                _embed(dispatches[firsts[name]], compiled, kernels.FOLLOW_UP)
            if not are_alone:
                kernel.erase()
        idle = (
            mlir.error_at(x.location, f"nothing dispatches kernel '{dispatch.symbol(x)}'")
            for x in dispatch.kernels_in(module)
            if not are_alone
        )
        return [*assignment.left, *idle]


def _require_kernels(found: list[ir.Operation], dispatches: dict[str, list[kernels.Call]]) -> None:
    names = {dispatch.symbol(kernel) for kernel in found}
    for name, ops in dispatches.items():
        for op in ops if name not in names else ():
            if _BINARY not in op.attributes or not op.attributes[_BINARY].value_bytes:
                raise mlir.error_at(op.location, f"there is no kernel '{name}' to compile")


def _embed(ops: list[ir.Operation], compiled: Compiled, prefix: str) -> None:
    if compiled.facts is not None:
        kernels.set_launch(ops, compiled.facts, prefix)
    binary = ir.StringAttr.get(compiled.binary)
    for op in ops:
        op.attributes[prefix + _BINARY] = binary
    if compiled.follow_up is not None:
        _embed(ops, compiled.follow_up, kernels.FOLLOW_UP)
