"""Reading and making constants."""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rocfuse import mlir
from rocfuse.dialects.unknown_attributes import complaint_about
from rocfuse.mlir import ir
from rocfuse.runtime.dlpack import capsule_address
from rocfuse.storage.model_files import Extent
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Array, DType, TensorType

CONSTANT_OPS = ("hip.constant", "arith.constant")
EMPTY_OPS = ("tensor.empty", "rocfuse.empty")
"""The second takes no operands for its dynamic extents, since its type names them."""
EXTENTS, IOTA = "rocfuse.extents", "rocfuse.iota"
BAKED = "rocfuse.baked"
"""A module attribute that lists the named weights that its importer replaced by their values."""

_SOURCES = ("value", "location", "offset", "size", "memory_address")
_ATTRIBUTES = frozenset({*_SOURCES, "serialization_order", "symbol_name_hint", "source_name"})

LARGEST_UNIQUED_BYTES = 1024
"""Larger arrays become resources, which MLIR neither copies nor hashes."""


def constant_op(value: ir.Value | None) -> ir.Operation | None:
    op = None if value is None else mlir.defining_op(value)
    return op if op is not None and op.name in CONSTANT_OPS else None


def create(array: Array, name: str | None = None, dtype: DType | None = None) -> ir.Value:
    """A `hip.constant`. With a `name` it is a parameter of the model, which can be bound anew.

    `dtype` tells `si8` from `i8`, which NumPy does not.
    """
    array = np.asarray(array, order="C")
    tensor = mlir.tensor_type(TensorType(array.shape, dtype or DType.of(array.dtype)))
    if array.nbytes > LARGEST_UNIQUED_BYTES:
        raw = array.reshape(-1).view(np.uint8)
        value = ir.DenseResourceElementsAttr.get_from_buffer(raw, "weights", tensor, alignment=8)
    else:
        value = dense(array, tensor)
    named = {} if name is None else {"source_name": ir.StringAttr.get(name)}
    return mlir.create("hip.constant", (), tensor, value=value, **named)


def dense(array: Array, tensor: ir.Type) -> ir.Attribute:
    """The bindings take the floats that NumPy lacks only as their bits."""
    raw = np.asarray(array, order="C")
    raw = raw.view(f"u{raw.itemsize}") if DType.of(raw.dtype).is_float else raw
    return ir.DenseElementsAttr.get(raw, type=tensor)


def empty(tensor: ir.Type) -> ir.Value:
    """Make a fresh destination."""
    return mlir.create(EMPTY_OPS[not tensor.has_static_shape], (), tensor)


def parameter_name(op: ir.Operation) -> str | None:
    if "source_name" in op.attributes and isinstance(op.attributes["source_name"], ir.StringAttr):
        return str(op.attributes["source_name"].value)
    return None


def inline_value(value: ir.Value | None) -> Array | None:
    """The contents of a tensor constant that the IR itself holds. Valid while its context lives."""
    op = constant_op(value)
    if op is None or "value" not in op.attributes or complaint_about(op, _ATTRIBUTES):
        return None
    tensor = mlir.describe(op.result.type)
    try:
        return None if tensor is None else _contents(op.attributes["value"], tensor)
    except Error as error:
        raise mlir.error_at(op.location, error.message) from None


def baked_values(module: ir.Operation) -> dict[str, Array]:
    if BAKED not in module.attributes:
        return {}
    complaint = mlir.error_at(module.location, f"'{BAKED}' must be a dictionary of dense tensors")
    if not isinstance(entries := module.attributes[BAKED], ir.DictAttr):
        raise complaint
    values = {}
    for entry in entries:
        is_dense = isinstance(entry.attr, ir.DenseElementsAttr)
        tensor = mlir.describe(entry.attr.type) if is_dense else None
        if tensor is None or (array := _contents(entry.attr, tensor)) is None:
            raise complaint
        values[entry.name] = array
    return values


def literal(value: ir.Value) -> float | None:
    """The number that fills an inline constant, unless it is a parameter and so may change."""
    op = constant_op(value)
    if op is None or "value" not in op.attributes or parameter_name(op) is not None:
        return None
    attribute = op.attributes["value"]
    if not isinstance(attribute, ir.DenseElementsAttr) or not attribute.is_splat:
        return None
    array = inline_value(value)
    return None if array is None or array.size == 0 else first_element(array)


def first_element(array: Array) -> float:
    element = array[(0,) * array.ndim]
    return float(element) if DType.of(array.dtype).is_float else int(element)


def is_half_stored(value: ir.Value) -> bool:
    """Whether it is a constant of 4-bit integers, which hip-ep types as a byte for each."""
    op, tensor = constant_op(value), mlir.describe(value.type)
    if op is None or tensor is None or "size" not in op.attributes:
        return False
    return bool(op.attributes["size"].value < tensor.bytes)


def read(op: ir.Operation, read_file: Callable[[Extent], Array] | None) -> Array:
    """The contents of any constant. `read_file` is None if the model has no folder."""
    with mlir.located(op.location):
        tensor = mlir.type_of(op.result)
        if complaint := complaint_about(op, _ATTRIBUTES):
            raise Error(f"the constant {complaint}")
        if (array := inline_value(op.result)) is not None:
            return array
        if "value" in op.attributes:
            raise Error("the constant's value must be dense elements or a dense_resource")
        if "location" not in op.attributes:
            raise Error("the constant's data is in another process's memory, not in the model")
        name, offset = op.attributes["location"].value, op.attributes["offset"].value
        if read_file is None:
            raise Error(f"the constant is in the file '{name}', so the model must be a file too")
        try:
            raw = read_file(Extent(name, offset, op.attributes["size"].value))
        except Error as problem:
            raise Error(f"cannot read weights file '{name}': it {problem.message}") from None
        if is_half_stored(op.result):
            raw = np.pad(raw, (0, tensor.bytes - raw.size))
        return _typed(raw, tensor).reshape(tensor.shape)


def files_named_in(module: ir.Operation) -> set[str]:
    """The files that any constant names, even one that nothing reads."""
    found = (op.attributes for op in mlir.ops_within(module) if op.name in CONSTANT_OPS)
    names = (attributes["location"] for attributes in found if "location" in attributes)
    return {name.value for name in names if isinstance(name, ir.StringAttr)}


def _typed(raw: Array, tensor: TensorType) -> Array:
    """A kernel takes a bool to be 0 or 1."""
    return raw != 0 if tensor.dtype.is_bool else raw.view(tensor.dtype.numpy)


def _contents(attribute: ir.Attribute, tensor: TensorType) -> Array | None:
    dtype = tensor.dtype.numpy
    if tensor.size == 0:
        return np.empty(tensor.shape, dtype)
    handle = ctypes.c_void_p(capsule_address(attribute._CAPIPtr))
    if is_resource(attribute):
        span = _native("_ZN4mlir25DenseResourceElementsAttr7getDataEv", _Span)(ctypes.byref(handle))
        if span.size == 0:
            raise Error("dense_resource has no data; was the file printed with resources elided?")
        if span.size != tensor.bytes:
            raise Error(
                f"dense_resource holds {span.size} bytes, but {tensor} needs {tensor.bytes}"
            )
        return _typed(_view(span.data, span.size, attribute), tensor).reshape(tensor.shape)
    if not isinstance(attribute, ir.DenseElementsAttr):
        return None
    stored = () if attribute.is_splat else tensor.shape
    address = _native("mlirDenseElementsAttrGetRawData", ctypes.c_void_p)(handle)
    raw = _view(address, math.prod(stored) * dtype.itemsize, attribute)
    elements = _typed(raw, tensor).reshape(stored)
    return elements if stored == tensor.shape else np.broadcast_to(elements, tensor.shape)


def is_resource(attribute: ir.Attribute) -> bool:
    # Unlike other attributes, a resource is not handed out as its own class.
    try:
        ir.DenseResourceElementsAttr(attribute)
    except ValueError:
        return False
    return True


# The bindings can read neither a resource nor bf16, so the library underneath is called directly.


class _Span(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t))


def _view(address: int, size: int, owner: ir.Attribute) -> Array:
    memory: Any = (ctypes.c_uint8 * size).from_address(address)
    memory.owner = owner  # keeps the context, and with it the data, alive
    array = np.frombuffer(memory, np.uint8)
    array.flags.writeable = False
    return array


@functools.cache
def _native(symbol: str, result: Any) -> Callable[[Any], Any]:
    library = ctypes.CDLL(str(mlir.C_API_LIBRARY))
    return ctypes.PYFUNCTYPE(result, ctypes.c_void_p)((symbol, library))
