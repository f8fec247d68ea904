"""Element and tensor types. Free of MLIR, so that the runtime can share them."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rocfuse.support.errors import Error
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import symbols_in, typical
from rocfuse.types.extents.values import substitute

Array = NDArray[Any]
Shape = tuple[int, ...]
"""An extent may be `Symbolic`."""

DYNAMIC = -(2**63)
"""The extent that MLIR prints as `?`, where nothing gives it a name."""


class DType(enum.Enum):
    """An element type; its value is the MLIR spelling. Signless integers are signed."""

    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"
    F64 = "f64"
    F8E4M3FN = "f8E4M3FN"
    F8E4M3FNUZ = "f8E4M3FNUZ"
    F8E5M2 = "f8E5M2"
    F8E5M2FNUZ = "f8E5M2FNUZ"
    I1 = "i1"
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    SI8 = "si8"
    SI16 = "si16"
    SI32 = "si32"
    SI64 = "si64"
    UI8 = "ui8"
    UI16 = "ui16"
    UI32 = "ui32"
    UI64 = "ui64"
    I4 = "i4"
    UI4 = "ui4"
    I2 = "i2"
    UI2 = "ui2"

    def __init__(self, spelling: str) -> None:
        self.is_fp8 = spelling.startswith("f8")
        """Such a float can be moved, converted and multiplied as a matrix, but no more."""
        spelling = "f8" if self.is_fp8 else spelling
        family = spelling.rstrip("0123456789")
        self.bits = int(spelling[len(family) :])
        self.bytes = max(1, self.bits // 8)
        self.is_float = family in ("f", "bf")
        self.is_bool = self.bits == 1
        self.is_sub_byte = 1 < self.bits < 8
        """Such an element has a byte to itself, as in NumPy, and can only be converted."""
        self.is_unsigned = family == "ui"
        self.is_signed = family in ("i", "si") and not self.is_bool

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self in _ML_DTYPES:
            import ml_dtypes  # slow to import, and most models have none of these types

            own: np.dtype[Any] = np.dtype(getattr(ml_dtypes, _ML_DTYPES[self]))
            return own
        code = "b" if self.is_bool else "f" if self.is_float else "u" if self.is_unsigned else "i"
        return np.dtype(f"{code}{self.bytes}")

    def __str__(self) -> str:
        return self.value

    @property
    def is_narrow_float(self) -> bool:
        return self.is_float and self.bits == 16

    @property
    def widened(self) -> "DType":
        """The type that arithmetic on this one is carried out in."""
        return DType.F32 if self.is_narrow_float or self.is_fp8 else self

    @property
    def summed(self) -> "DType":
        """The type that products of this one are summed in."""
        return DType.I32 if self in BYTES else self.widened

    @property
    def byte(self) -> "DType":
        """The byte that is signed if this type is."""
        return DType.I8 if self.is_signed else DType.UI8

    @staticmethod
    def of(dtype: DTypeLike) -> "DType":
        """The element type of a NumPy array; signed integers come back signless."""
        wanted = np.dtype(dtype)
        for candidate in _NUMPY_S_OWN if wanted.type.__module__ == "numpy" else DType:
            if candidate.numpy == wanted:
                return candidate
        raise Error(f"element type {wanted} is not supported")


_ML_DTYPES = {
    DType.BF16: "bfloat16",
    **{t: f"float8_{t.value[2:].lower()}" for t in DType if t.is_fp8},
    **{t: f"{'u' * t.is_unsigned}int{t.bits}" for t in DType if t.is_sub_byte},
}
_NUMPY_S_OWN = tuple(t for t in DType if t not in _ML_DTYPES)
FP8 = frozenset(t for t in DType if t.is_fp8)
FLOATS = frozenset(t for t in DType if t.is_float) - FP8
SUB_BYTES = frozenset(t for t in DType if t.is_sub_byte)
INTEGERS = frozenset(t for t in DType if t.is_signed or t.is_unsigned) - SUB_BYTES
BYTES = frozenset(t for t in INTEGERS if t.bits == 8)
NUMBERS = FLOATS | INTEGERS
BOOLEANS = frozenset({DType.I1, DType.UI8})
"""hip-ep imports an ONNX bool as `ui8`."""
ALL_TYPES = frozenset(DType) - SUB_BYTES - FP8
"""The types that ordinary ops take."""
MOVABLE = ALL_TYPES | FP8
"""The types that views, gathers and casts take."""


@dataclass(frozen=True)
class TensorType:
    """A dense row-major tensor."""

    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        spelled = ("?" if n == DYNAMIC else f"({n})" if symbols_in(n) else n for n in self.shape)
        return f"tensor<{''.join(f'{n}x' for n in spelled)}{self.dtype}>"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        return DYNAMIC not in self.shape

    @property
    def symbols(self) -> list[Symbol]:
        return symbols_in(*self.shape)

    @property
    def typical(self) -> "TensorType":
        return TensorType(tuple(map(typical, self.shape)), self.dtype)

    def with_extent(self, axis: int, extent: int) -> "TensorType":
        shape = list(self.shape)
        shape[axis] = extent
        return TensorType(tuple(shape), self.dtype)

    def at(self, values: Mapping[str, int]) -> "TensorType":
        """The type with these values for its symbols."""
        return TensorType(tuple(substitute(n, values) for n in self.shape), self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes

    @staticmethod
    def of(array: Array) -> "TensorType":
        return TensorType(array.shape, DType.of(array.dtype))
