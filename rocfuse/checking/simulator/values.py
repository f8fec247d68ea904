"""How an SSA value is held for a batch of workgroups.

Every value is an array with the axes (item, workgroup, thread), where an item is an element of a
vector. An axis along which the value does not vary may have length 1, so a constant is one number,
a splat is as cheap as a scalar, and an address made from the thread id is worked out once for the
whole batch. Integers are held signed, and i1 as bool. Values are never changed in place.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from rocfuse.checking.simulator.faults import Unsupported
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Array, DType

NumpyType = np.dtype[Any]

FLAG = np.dtype(np.int32)

_ELEMENTS = {dtype.value: dtype.numpy for dtype in DType if dtype.value[0] in "fbi"}
_ELEMENTS["index"] = np.dtype(np.int64)
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_TYPE = re.compile(r"(?:vector<|memref<)?((?:[\d?]+x)*)(\w+)(?:, (.+))?>?")
_STRUCT = re.compile(r"!llvm.struct<\(([if]32)(, \1)*\)>")
"""An intrinsic's results, which are held as a vector's items are."""
_LITERAL = re.compile(r"[-+.\w]+")


@dataclass(frozen=True)
class ValueType:
    """A scalar, a vector, a memref or a pointer to flags. A dynamic extent is -1."""

    shape: tuple[int, ...]
    dtype: NumpyType
    is_pointer: bool = False

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind not in "ib"


def type_of(value: ir.Value) -> ValueType:
    return parse_type(str(value.type))


def parse_type(text: str) -> ValueType:
    if text in _ELEMENTS:
        return ValueType((), _ELEMENTS[text])
    if text == "!llvm.ptr<1>":
        return ValueType((-1,), FLAG, is_pointer=True)
    if fields := _STRUCT.fullmatch(text):
        return ValueType((text.count(",") + 1,), _ELEMENTS[fields[1]])
    match = _TYPE.fullmatch(text)
    if match is None or match[2] not in _ELEMENTS or re.search("strided|affine_map", text):
        raise Unsupported(f"type {text} is not supported")
    shape = tuple(int(n) for n in match[1].replace("?", "-1").split("x")[:-1])
    if text.startswith("memref") and (len(shape) != 1 or match[2] == "i1"):
        raise Unsupported(f"type {text} is not supported: a memref is 1-D, of whole bytes")
    return ValueType(shape, _ELEMENTS[match[2]])


def unsigned(value: Array) -> Array:
    """The same bits as unsigned integers."""
    return value.view(_UNSIGNED[value.itemsize])


def all_items(value: Array, count: int) -> Array:
    """`value` with its item axis at full length, even if it is a splat."""
    return value if len(value) == count else np.broadcast_to(value, (count, *value.shape[1:]))


def spread(value: Array, shape: tuple[int, ...]) -> Array:
    return value if value.shape == shape else np.broadcast_to(value, shape)


def uniform(number: Any, dtype: Any = np.int64) -> Array:
    return np.array(number, dtype).reshape(-1, 1, 1)


def poison(dtype: NumpyType) -> Array:
    """A value that spoils any result or address that it reaches."""
    if dtype.kind == "b":
        return uniform(True, dtype)
    if dtype.kind == "i":
        return uniform([0xA5] * dtype.itemsize, np.uint8).reshape(1, 1, -1).view(dtype)
    return uniform(np.nan, dtype)


def constant(attribute: ir.Attribute, dtype: NumpyType) -> Array:
    """Read from the printed form, since the bindings cannot give the bits of every type."""
    text = str(attribute).partition(" : ")[0].removeprefix("dense<")
    if text.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(text[3:-2]), dtype).reshape(-1, 1, 1)
    return np.concatenate([_literal(word, dtype) for word in _LITERAL.findall(text)])


def _literal(word: str, dtype: NumpyType) -> Array:
    if dtype.kind == "b":
        return uniform(word == "true", dtype)
    if dtype.kind == "i":
        return uniform(int(word), dtype)
    if word.startswith("0x"):
        return uniform(int(word, 16), _UNSIGNED[dtype.itemsize]).view(dtype)
    return uniform(float(word), dtype)
