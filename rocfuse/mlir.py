"""The MLIR bindings. Only this module knows which build they come from."""

import importlib.util
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from types import ModuleType
from typing import Any

from rocfuse.support.errors import Error, together
from rocfuse.support.imports import import_bindings
from rocfuse.types import limits
from rocfuse.types.datatypes import DYNAMIC, DType, TensorType
from rocfuse.types.extents.symbolic import Symbolic
from rocfuse.types.extents.text import parse_list

import_bindings()

from flydsl._mlir import _mlir_libs, ir, passmanager  # noqa: E402

__all__ = [
    "ir",
    "passmanager",
]

C_API_LIBRARY = next(Path(_mlir_libs.__file__).parent.glob("lib*PythonCAPI.so*"))

# Each time the bindings hand out an op, they try to import Python classes for its dialect. For
# dialects that have none, an empty module makes that fifty times quicker.
for _dialect in ("hip", "rocfuse", "tensor", "ub", "amdgpu", "nvgpu", "nvvm"):
    _name = f"{ir.__name__.rpartition('.')[0]}.dialects.{_dialect}"
    if _name not in sys.modules and importlib.util.find_spec(_name) is None:
        sys.modules[_name] = ModuleType(_name)

_EXTENTS = "extents: "
_DTYPES = {dtype.value: dtype for dtype in DType}
_FLOATS = {ir.F16Type: DType.F16, ir.BF16Type: DType.BF16, ir.F32Type: DType.F32}
"""Printing a type to learn what it is takes ten times as long as asking for its class."""


def forgo_op_classes() -> None:
    """Skip the bindings' generated op classes in our own processes. They take 0.2 s to import."""
    _mlir_libs._mlir.globals.dialect_search_modules = []


def new_context() -> ir.Context:
    context = ir.Context()
    context.allow_unregistered_dialects = True
    # Python passes need the GIL, which a pass manager's worker thread would wait on for ever.
    context.enable_multithreading(False)
    return context


def element_type(dtype: DType) -> ir.Type:
    return ir.Type.parse(dtype.value)


def tensor_type(tensor: TensorType) -> ir.Type:
    """A symbolic extent is a `?`, and the type's encoding lists what those stand for."""
    limits.require_bytes(tensor.shape, tensor.dtype.bytes)
    named = [repr(n) for n in tensor.shape if isinstance(n, Symbolic)]
    shape = [DYNAMIC if isinstance(n, Symbolic) else n for n in tensor.shape]
    if any(DYNAMIC < n < 0 for n in shape):
        raise Error(f"{tensor} has a negative extent; narrow the ranges of its symbols")
    encoding = ir.StringAttr.get(_EXTENTS + ", ".join(named)) if named else None
    return ir.RankedTensorType.get(shape, element_type(tensor.dtype), encoding)


def describe(value_type: ir.Type) -> TensorType | None:
    """A ranked tensor of a known element type, or None for any other type."""
    if not isinstance(value_type, ir.RankedTensorType):
        return None
    element, shape, encoding = value_type.element_type, value_type.shape, value_type.encoding
    if encoding is not None:
        if not isinstance(encoding, ir.StringAttr) or not encoding.value.startswith(_EXTENTS):
            return None
        named = list(parse_list(encoding.value.removeprefix(_EXTENTS)))
        if len(named) != shape.count(DYNAMIC):
            raise Error(f"{value_type} must name each of its dynamic extents")
        shape = [named.pop(0) if n == DYNAMIC else n for n in shape]
    dtype = _FLOATS.get(type(element)) or _DTYPES.get(str(element))
    return None if dtype is None else TensorType(tuple(shape), dtype)


def type_of(value: ir.Value) -> TensorType:
    described = describe(value.type)
    if described is None:
        raise error_at(value.location, f"type {value.type} is not supported")
    return described


def i64(number: int) -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), number)


def create(name: str, operands: Any = (), result: ir.Type | None = None, **attributes: Any) -> Any:
    """Insert an op with no regions. Returns its result, or the op if it has none."""
    if result is None:
        return ir.Operation.create(name, [], operands, attributes)
    return ir.Operation.create(name, [result], operands, attributes).result


def defining_op(value: ir.Value) -> ir.Operation | None:
    return value.owner.operation if isinstance(value, ir.OpResult) else None


def body_of(op: ir.Operation) -> ir.Block:
    """The first block of a module or a function."""
    return op.regions[0].blocks[0]


def ops_in(block: ir.Block) -> list[ir.Operation]:
    return [op.operation for op in block.operations]


def own_ops(function: ir.Operation) -> list[ir.Operation]:
    """The ops in all of the function's blocks, but none that is nested in another op."""
    return [op for block in function.regions[0].blocks for op in ops_in(block)]


def ops_within(root: ir.Operation, order: Any = ir.WalkOrder.PRE_ORDER) -> list[ir.Operation]:
    """List `root` and every op inside it, by default in the order of the text."""
    ops: list[ir.Operation] = []
    advance = ir.WalkResult.ADVANCE

    def collect(op: ir.Operation) -> ir.WalkResult:
        ops.append(op)
        return advance

    root.walk(collect, order)
    return ops


def object_bytes(attribute: ir.Attribute) -> bytes:
    """The contents of a `#gpu.object`."""
    from flydsl._mlir._mlir_libs import _mlirDialectsGPU

    return bytes(_mlirDialectsGPU.ObjectAttr(attribute).object)


def place(location: ir.Location, file_name: Callable[[str], str] = str) -> str | None:
    """`file:line:col`, or failing that a node's name, for the front of a message."""
    if isinstance(location, ir.FileLineColLoc):
        return f"{file_name(location.filename)}:{location.start_line}:{location.start_col}"
    if isinstance(location, ir.NameLoc):
        return place(location.child_loc, file_name) or str(location.name_str)
    if isinstance(location, ir.CallSiteLoc):
        return place(location.callee, file_name)
    if isinstance(location, ir.FusedLoc):
        return next(filter(None, (place(x, file_name) for x in location.locations)), None)
    return None


def portable(file: str) -> str:
    """Programs, plans and pages are passed on, and must not show where their source lay."""
    path = PureWindowsPath(file)  # it reads POSIX paths too
    return path.name if path.root else file


def error_at(location: ir.Location, message: str) -> Error:
    return Error(message, place(location))


@contextmanager
def located(location: ir.Location) -> Iterator[None]:
    """Give `location` to any Error from the block that has none."""
    try:
        yield
    except Error as error:
        if error.where is None:
            raise error_at(location, error.message) from None
        raise


@contextmanager
def native_errors(origin: Callable[[ir.Location], ir.Location] = lambda x: x) -> Iterator[None]:
    """Turn the native parser's, verifier's or pass manager's complaints into an Error."""

    def converted(diagnostic: Any) -> Error:
        # A diagnostic's location does not come as its own class.
        location = ir.Location.from_attr(diagnostic.location.attr, diagnostic.location.context)
        error = error_at(origin(location), diagnostic.message)
        error.notes = list(map(converted, diagnostic.notes))
        return error

    try:
        yield
    except ir.MLIRError as failure:
        errors = list(map(converted, failure.error_diagnostics))
        raise (together(errors) if errors else Error(str(failure))) from None


def location_of(error: Error, otherwise: ir.Operation) -> ir.Location:
    """The inverse of `place`."""
    if error.where is None:
        return otherwise.location
    if match := re.fullmatch(r"(.*):(\d+):(\d+)", error.where):
        return ir.Location.file(match[1], int(match[2]), int(match[3]), context=otherwise.context)
    return ir.Location.name(error.where, context=otherwise.context)
