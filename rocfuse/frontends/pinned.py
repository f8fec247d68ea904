"""The values that the user pins inputs to. This needs neither MLIR nor ONNX."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Array, DType, Shape

MOST_ELEMENTS = 2**20


@dataclass(frozen=True)
class PinnedValue:
    """Plain data, as it is part of a key in the cache. The input supplies the element type."""

    shape: Shape
    elements: tuple[float, ...]

    @staticmethod
    def of(name: str, given: Any) -> "PinnedValue":
        complaint = f"the value given for '{name}' is not a number or an array of numbers"
        try:
            array = np.asarray(given)
        except (TypeError, ValueError, RuntimeError):
            raise Error(complaint) from None
        if array.dtype.kind not in "biuf" and array.dtype not in [t.numpy for t in DType]:
            raise Error(complaint)
        if array.size > MOST_ELEMENTS:
            raise Error(f"the value given for '{name}' has more than {MOST_ELEMENTS} elements")
        array = array if array.dtype.kind in "biu" else array.astype(np.float64)
        return PinnedValue(array.shape, tuple(array.ravel().tolist()))

    def array(self, name: str, shape: Shape, dtype: DType) -> Array:
        """The value of an input of this type. A single number fills it."""
        if self.shape not in ((), shape):
            shapes = f"{list(shape)}, but its value has {list(self.shape)}"
            raise Error(f"input '{name}' has the shape {shapes}")
        for number in self.elements:
            if not _holds(dtype, number):
                raise Error(f"input '{name}' has the type {dtype}, which cannot hold {number}")
        elements = self.elements if dtype.is_float else list(map(int, self.elements))
        return np.broadcast_to(np.array(elements, dtype.numpy).reshape(self.shape), shape)


PinnedValues = Mapping[str, PinnedValue]


def with_shapes_of(
    values: PinnedValues, shapes: Mapping[str, Sequence[int]]
) -> dict[str, Sequence[int]]:
    """An array pins its input's shape as well."""
    return {**{name: x.shape for name, x in values.items() if x.shape}, **shapes}


def unknown_shape(name: str) -> Error:
    way_out = f"give an array, or its shape with --shape {name}=... or shapes="
    return Error(f"input '{name}' has a dynamic shape, so one number cannot fill it; {way_out}")


def _holds(dtype: DType, number: float) -> bool:
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return bool(np.isinf(np.float64(number).astype(dtype.numpy)) == np.isinf(float(number)))
    low, high = (0, 1) if dtype.is_bool else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
    return low <= number <= high and number == int(number)
