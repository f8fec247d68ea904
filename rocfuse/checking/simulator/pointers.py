"""LLVM pointers, which stay tied to the memory that they were made from."""

from typing import Any, NamedTuple

import numpy as np

from rocfuse.checking.simulator.chips import Chip
from rocfuse.checking.simulator.faults import Unsupported
from rocfuse.checking.simulator.global_memory import AddressSpace
from rocfuse.checking.simulator.semantics import (
    Constant,
    Meaning,
    Pure,
    Rule,
    defining_op,
    integers_attribute,
)
from rocfuse.checking.simulator.values import parse_type, poison, type_of, uniform
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Array

_DYNAMIC_INDEX = -(2**31)
_ADDRESS_OF = "memref.extract_aligned_pointer_as_index"
_CASTS = ("arith.index_cast", "arith.index_castui")
_WAYS_TO_A_POINTER = (("1", "i64"), ("3", "i64"), ("3", "i32"))
"""The address spaces, each with the integers that are wide enough for it."""


class Pointer(NamedTuple):
    memory: Any
    """Flags, a global buffer or a view of LDS."""
    offset: Array = uniform(0)
    """The offset counts bytes."""

    @property
    def name(self) -> str:
        return str(self.memory.name)


def is_into_memref(pointer: ir.Value) -> bool:
    """Every other pointer comes from a kernel's argument, and so points to flags."""
    while step := defining_op(pointer, "llvm.getelementptr"):
        pointer = step.operands[0]
    return defining_op(pointer, "llvm.inttoptr") is not None


def require_into_memref(pointer: ir.Value, space: int) -> None:
    if not is_into_memref(pointer) or str(pointer.type) != f"!llvm.ptr<{space}>":
        raise Unsupported(f"the pointer must be made from a memref in address space {space}")


def memref_behind(op: ir.Operation) -> ir.Value:
    """The memref whose address an `llvm.inttoptr` takes. It stands in for the op's operand."""
    cast = defining_op(op.operands[0], *_CASTS)
    address = cast and defining_op(cast.operands[0], _ADDRESS_OF)
    if not address:
        raise Unsupported("only the address of a memref can become a pointer")
    memref = address.operands[0]
    space = "3" if str(memref.type).endswith((", 3>", "<workgroup>>")) else "1"
    is_whole = (space, str(op.operands[0].type)) in _WAYS_TO_A_POINTER
    if not is_whole or str(op.result.type) != f"!llvm.ptr<{space}>":
        way = f"{op.operands[0].type} to {op.result.type}"
        raise Unsupported(f"the address of a {memref.type} does not survive going through {way}")
    return memref


def _address_of(op: ir.Operation, chip: Chip) -> Meaning:
    """Memory has no addresses here, so the number may be used for nothing but a pointer."""
    for cast in (use.owner for use in op.result.uses):
        if cast.name not in _CASTS or any(
            use.owner.name != "llvm.inttoptr" for use in cast.results[0].uses
        ):
            raise Unsupported("an address may only be cast and made into a pointer")
    return Constant(poison(type_of(op.result).dtype))


def _element_pointer(op: ir.Operation, chip: Chip) -> Meaning:
    indices = integers_attribute(op, "rawConstantIndices")
    element = str(op.attributes["elem_type"])
    if not is_into_memref(op.operands[0]) and element not in ("i32", "i64"):
        raise Unsupported("only one index into i32 flags or i64 words is supported")
    if len(indices) != 1 or parse_type(element).shape:
        raise Unsupported("only one index into an array of scalars is supported")
    stride = np.int64(parse_type(element).dtype.itemsize)

    def advance(pointer: Pointer, index: Array) -> Pointer:
        if isinstance(pointer.memory, AddressSpace):
            return Pointer(pointer.memory.at(index * stride))
        return Pointer(pointer.memory, pointer.offset + index * stride)

    if indices[0] == _DYNAMIC_INDEX:
        return Pure(advance)
    return Pure(lambda pointer: advance(pointer, uniform(indices[0])))


RULES: dict[str, Rule] = {
    _ADDRESS_OF: _address_of,
    "llvm.inttoptr": lambda op, chip: Pure(Pointer),
    "llvm.getelementptr": _element_pointer,
}
