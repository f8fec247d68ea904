"""How the 8-bit floats use their bits."""

from dataclasses import dataclass

from rocfuse.types.datatypes import DType

SIGN = 0x80


@dataclass(frozen=True)
class Format:
    mantissa: int
    """The number of bits after the exponent."""
    bias: int
    overflow: int
    """The code after that of the largest number."""
    nan: int

    @property
    def has_infinity(self) -> bool:
        return self.overflow != self.nan

    @property
    def has_negative_zero(self) -> bool:
        return self.nan != SIGN

    @property
    def largest(self) -> float:
        exponent, fraction = divmod(self.overflow - 1, 1 << self.mantissa)
        return (1 + fraction / (1 << self.mantissa)) * 2.0 ** (exponent - self.bias)


FORMATS = {
    DType.F8E4M3FN: Format(mantissa=3, bias=7, overflow=0x7F, nan=0x7F),
    DType.F8E4M3FNUZ: Format(mantissa=3, bias=8, overflow=SIGN, nan=SIGN),
    DType.F8E5M2: Format(mantissa=2, bias=15, overflow=0x7C, nan=0x7E),
    DType.F8E5M2FNUZ: Format(mantissa=2, bias=16, overflow=SIGN, nan=SIGN),
}
