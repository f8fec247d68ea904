"""`--compile-kernels`."""

from dataclasses import dataclass
from typing import ClassVar

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.lowering.lower import architecture_of
from rocfuse.mlir import ir
from rocfuse.passes import kernels
from rocfuse.passes.assign_perf_config import AssignPerfConfig
from rocfuse.passes.base import Pass


@dataclass(frozen=True)
class CompileKernels(Pass):
    """Embed each kernel's code object in its dispatches, and delete the kernel."""

    name: ClassVar[str] = "compile-kernels"

    arch: str | None = None
    """Replaces each kernel's `rock.arch`."""
    numerics: str = "exact"
    assembly: bool = False
    """Embed assembly text instead, to read or to test."""

    def rewrite(self, module: ir.Operation) -> None:
        fast = kernels.is_fast(self.numerics)
        AssignPerfConfig(self.arch).rewrite(module)
        kernels.merge_identical(module)
        dispatches = kernels.dispatches_by_kernel(module)
        # A kernel that nothing dispatches has nowhere to be embedded, so it stays.
        wanted = [
            op
            for op in mlir.ops_in(mlir.body_of(module))
            if (dispatch.is_kernel(op) or op.name == "gpu.module")
            and dispatch.symbol(op) in dispatches
        ]
        self._require_kernels(wanted, dispatches)
        for kernel, compiled in zip(
            wanted, kernels.compile_all(wanted, fast=fast, assembly=self.assembly)
        ):
            ops, binary = dispatches[dispatch.symbol(kernel)], ir.StringAttr.get(compiled.binary)
            if compiled.facts is not None:
                kernels.set_launch(ops, compiled.facts)
            for op in ops:
                op.attributes["kernel_binary"] = binary
            kernel.erase()

    def _require_kernels(
        self, present: list[ir.Operation], dispatches: dict[str, list[ir.Operation]]
    ) -> None:
        for kernel in present:
            with mlir.located(kernel.location):
                lowered_for = architecture_of(kernel).name
            if self.arch not in (None, lowered_for):
                message = f"the kernel is already lowered for {lowered_for}, not {self.arch}"
                raise mlir.error_at(kernel.location, message)
        names = {dispatch.symbol(kernel) for kernel in present}
        for name, ops in dispatches.items():
            for op in ops if name not in names else ():
                if (
                    "kernel_binary" not in op.attributes
                    or not op.attributes["kernel_binary"].value_bytes
                ):
                    raise mlir.error_at(op.location, f"there is no kernel '{name}' to compile")
