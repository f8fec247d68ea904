"""The work that a pass was asked for and did not do, and the warning that names it."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence

from rocfuse import mlir
from rocfuse.dialects import constants, dispatch, host, state, table
from rocfuse.mlir import ir
from rocfuse.support.errors import Error

Leftovers = Sequence[Error]
"""Each error says what was left, why and where."""

_NEED_NO_KERNEL = frozenset(
    {
        *constants.CONSTANT_OPS,
        *constants.EMPTY_OPS,
        *(name for name, row in table.TABLE.items() if row.is_reshape),
        constants.EXTENTS,
        dispatch.DISPATCH,
        dispatch.HIP_EP_DISPATCH,
        *host.DEFINES_SYMBOLS,
        state.STORED,
        "tensor.cast",
        "tensor.from_elements",
        "tosa.const",
    }
)


class WorkLeft(UserWarning):
    left: Leftovers = ()


def warn(title: str, left: Leftovers) -> None:
    """Log one line for each kind of leftover, with the location of the first."""
    if not left:
        return
    places = {error.message: f"{error.where}: " if error.where else "" for error in reversed(left)}
    lines = [
        f"\n  {places[message]}{message}" + (f" (and {count - 1} more)" if count > 1 else "")
        for message, count in Counter(error.message for error in left).items()
    ]
    warning = WorkLeft(f"pass '{title}' leaves work undone:{''.join(lines)}")
    warning.left = left
    warnings.warn(warning, stacklevel=1)


def at(op: ir.Operation, complaint: str) -> Error:
    return mlir.error_at(op.location, f"'{op.name}' op {complaint}")


def computing_ops(function: ir.Operation) -> Iterator[ir.Operation]:
    """Yield the ops that work on tensors outside a kernel, unless their results are unused."""
    for block in function.regions[0].blocks:
        for op in mlir.ops_in(block)[:-1]:
            if op.name in _NEED_NO_KERNEL or dispatch.PACKED in op.attributes:
                continue
            used = [x for x in op.results if next(x.uses, None) is not None]
            written = used if len(op.results) else op.operands  # an op on memrefs has no results
            if len(op.regions) or any(isinstance(x.type, ir.ShapedType) for x in written):
                yield op


def computing_in(module: ir.Operation, functions: Sequence[str]) -> list[ir.Operation]:
    return [op for x in dispatch.chosen_functions(module, functions) for op in computing_ops(x)]


def refusal(op: ir.Operation, otherwise: str) -> Error:
    """Why the op cannot be compiled. `otherwise` is the complaint if it can."""
    if op.name.startswith("tosa."):
        return at(op, "needs --fuse or --convert-tosa")
    try:
        table.view(op)
    except Error as error:
        return error
    return at(op, otherwise)


def passed_over(module: ir.Operation, names: Sequence[str], enters_kernels: bool) -> Leftovers:
    """Report the `functions` that a pass cannot work on, and modules that hold all the work."""
    chosen = set(map(dispatch.symbol, dispatch.chosen_functions(module, names)))
    chosen.update(map(dispatch.symbol, dispatch.kernels_in(module) if enters_kernels else ()))
    missing = [
        Error(f"there is no function '{name}' that has a body and is not a kernel")
        for name in names
        if name not in chosen
    ]
    inner = [] if dispatch.functions_in(module) else mlir.ops_in(mlir.body_of(module))
    nested = (op for op in inner if op.name == "builtin.module")
    return [*missing, *(at(op, "is nested, so the pass does not enter it") for op in nested)]


def without_kernels(module: ir.Operation, names: Sequence[str]) -> Leftovers:
    """Every op, if hip-ep's fusion of the functions `names` has made no kernel at all."""
    if any(dispatch.is_kernel(op) or dispatch.is_dispatch(op) for op in mlir.ops_within(module)):
        return []
    left: list[Error] = []
    for function in dispatch.functions_in(module):
        name = dispatch.symbol(function)
        why = "is not one that hip-ep fuses; --fuse takes more"
        if name not in names:
            why = f"is in '{name}', not in '{names[0]}'" if names else "is in no chosen function"
        left += (refusal(op, why) for op in computing_ops(function))
    return left
