"""Hiding a value from LLVM's optimiser, on AMD.

It is empty inline assembly, since this LLVM cannot select its arithmetic fence on uniform values.
"""

from rocfuse.datatypes import DType
from rocfuse.elements.convert import convert
from rocfuse.elements.value import Value
from rocfuse.mlir import ir


def opaque(x: Value, *, pinned: bool = False) -> Value:
    """The same value. If it is `pinned`, it is also computed here and no later."""
    if x.dtype.bits < 32 and not x.dtype.is_float:  # the constraint takes whole registers
        return convert(opaque(convert(x, DType.I32), pinned=pinned), x.dtype)
    assembly = {"asm_string": ir.StringAttr.get(""), "constraints": ir.StringAttr.get("=v,0")}
    assembly |= {"has_side_effects": ir.UnitAttr.get()} if pinned else {}
    return Value.join([element.apply("llvm.inline_asm", **assembly) for element in x.elements()])
