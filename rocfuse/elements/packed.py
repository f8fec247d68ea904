"""Terms for integers of 2, 4 or 8 bits that share bytes, the first in the lowest bits."""

from dataclasses import dataclass

from rocfuse.elements.hardware import Hardware
from rocfuse.elements.index import Index
from rocfuse.elements.terms import Count, Load, Term, apply, converted
from rocfuse.elements.value import Value
from rocfuse.types.datatypes import DType


def field_of(byte: Term, place: Index, bits: int) -> Term:
    """Field number `place` of a byte, as an unsigned number."""
    byte = converted(byte, DType.UI8)
    if bits == 8:
        return converted(byte, DType.UI32)

    def extract(_: Hardware, x: Value, shift: Value) -> Value:
        return x >> shift & (1 << bits) - 1

    return apply(DType.UI32, extract, converted(byte, DType.UI32), Count(DType.UI32, place * bits))


@dataclass(eq=False, repr=False, kw_only=True)
class PackedLoad(Load):
    """Field number `place` of the byte at `offset`. Only a `Dequantized` may use it.

    A vector of fields that fills whole words stays in those words, and so takes few registers.
    """

    place: Index
    bits: int

    def __post_init__(self) -> None:
        self._depend_on(indices=(self.offset, self.place, *self.mask))

    @property
    def in_a_cell(self) -> int:
        return 8 // self.bits


@dataclass(eq=False, repr=False)
class Dequantized(Term):
    """`(code - zero) * scale`, computed in f32 and rounded once. Without a scale, it is not."""

    code: Term
    zero: Term
    scale: Term | None
    run: int
    """This many neighbours along K, from a multiple of it, share their zero and their scale."""

    def __post_init__(self) -> None:
        self._depend_on(filter(None, (self.code, self.zero, self.scale)))

    @property
    def unscaled(self) -> "Dequantized":
        """f16 holds every difference of two bytes."""
        dtype = DType.F32 if self.zero.dtype.is_float else DType.F16
        return Dequantized(dtype, self.code, self.zero, None, self.run)


def code_of(byte: Term, place: Index, bits: int) -> Term:
    """`field_of` for a `Dequantized`."""
    if not isinstance(byte, Load) or byte.operands:
        return field_of(byte, place, bits)
    return PackedLoad(DType.UI32, byte.argument, byte.offset, byte.mask, place=place, bits=bits)
