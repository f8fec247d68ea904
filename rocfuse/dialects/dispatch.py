"""Kernels, and the two ops that launch them."""

from rocfuse import mlir
from rocfuse.mlir import ir

HIP_EP_DISPATCH = "hip.rocmlir"
"""hip-ep's: one output, one launch, no workspace and no scalars."""
DISPATCH = "rocfuse.dispatch"
"""Ours, which may have several outputs."""

KERNEL = "rock.kernel"
ARCH = "rock.arch"
PERF_CONFIG = "perf_config"
PACKED = "rocfuse.packed"
"""On an op over constants alone: it runs on the host when weights are loaded, not in a kernel."""


def is_dispatch(op: ir.Operation) -> bool:
    return op.name in (HIP_EP_DISPATCH, DISPATCH)


def is_kernel(op: ir.Operation) -> bool:
    return bool(op.name == "func.func" and KERNEL in op.attributes)


def symbol(op: ir.Operation) -> str:
    return str(op.attributes["sym_name"].value)


def functions_in(module: ir.Operation) -> list[ir.Operation]:
    return [op for op in mlir.ops_in(mlir.body_of(module)) if op.name == "func.func"]


def kernels_in(module: ir.Operation) -> list[ir.Operation]:
    return [op for op in functions_in(module) if is_kernel(op)]


def callee(dispatch: ir.Operation) -> str:
    return str(dispatch.attributes["kernel"].value)


def inputs_of(dispatch: ir.Operation) -> list[ir.Value]:
    """The `ins`, which are the kernel's arguments."""
    operands = list(dispatch.operands)
    return operands[1 : len(operands) - len(dispatch.results)]
