"""Judging a result against what the reference allows. Needs no MLIR."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rocfuse.support.errors import Error
from rocfuse.types.arrays import bounds
from rocfuse.types.datatypes import Array, DType, TensorType


@dataclass(frozen=True, eq=False)
class Expectation:
    """The reference's result, and for each element the least and greatest that is also right.

    -0 counts as less than +0. Bounds of NaN ask for a NaN, and bounds of -inf and +inf together
    allow anything. The bounds of a float tensor may be of a wider type than its value.
    """

    value: Array
    low: Array
    high: Array

    @staticmethod
    def exactly(value: Array) -> "Expectation":
        return Expectation(value, value, value)

    @property
    def is_exact(self) -> bool:
        return self.low is self.high

    def moved(self, move: Callable[[Array], Array]) -> "Expectation":
        """The expectation after a function that only copies elements."""
        if self.is_exact:
            return Expectation.exactly(move(self.value))
        return Expectation(move(self.value), move(self.low), move(self.high))

    def unconstrained(self) -> Array:
        """Mark the elements where any result is right, as after an integer division by zero."""
        least, greatest = extremes(self.value.dtype)
        free: Array = (self.low == least) & (self.high == greatest)
        return free

    def admits(self, actual: Array) -> Array:
        """Mark the elements of `actual` that are right."""
        dtype = DType.of(self.value.dtype)
        right: Array
        if not dtype.is_float:
            # A bool is compared as its byte, which must be 0 or 1.
            stored = actual.view(np.uint8) if dtype.is_bool else actual
            right = (self.low <= stored) & (stored <= self.high)
            return right
        with np.errstate(invalid="ignore"):  # signalling NaNs
            low, high, x = (a.astype(np.float64) for a in (self.low, self.high, actual))
            right = in_order(low, x) & in_order(x, high)
            right |= np.isnan(x) & (np.isnan(low) | self.unconstrained())
        return right


@dataclass(frozen=True)
class Mismatch:
    """The first wrong element of a tensor."""

    index: tuple[int, ...]
    actual: float
    expected: float
    low: float
    high: float
    wrong: int
    """How many elements are wrong, out of `size`."""
    size: int

    def __str__(self) -> str:
        allowed = (
            f"anything from {self.low} to {self.high}" if self.low < self.high else "only that"
        )
        return (
            f"element {list(self.index)} is {self.actual}, but the reference gives "
            f"{self.expected} and allows {allowed} ({self.wrong} of {self.size} elements differ)"
        )


def compare(actual: Array, expected: Expectation) -> Mismatch | None:
    """Return None if every element of `actual` is right."""
    given, wanted = TensorType.of(actual), TensorType.of(expected.value)
    if given != wanted:
        raise Error(f"cannot compare a result of {given} with a reference of {wanted}")
    wrong = ~expected.admits(actual)
    if not wrong.any():
        return None
    index = tuple(map(int, np.unravel_index(np.argmax(wrong), actual.shape)))
    stored = actual.view(np.uint8) if given.dtype.is_bool else actual
    number = float if given.dtype.is_float else int
    found, value, low, high = (
        number(array[index]) for array in (stored, expected.value, expected.low, expected.high)
    )
    return Mismatch(index, found, value, low, high, int(wrong.sum()), actual.size)


def in_order(a: Array, b: Array) -> Array:
    """`a <= b` for floats, with -0 below +0."""
    ordered: Array = (a < b) | ((a == b) & (np.signbit(a) >= np.signbit(b)))
    return ordered


def extremes(dtype: np.dtype[np.generic]) -> tuple[float, float]:
    """The least and greatest values of an element type."""
    element = DType.of(dtype)
    if element.is_float:
        return -np.inf, np.inf
    if element.is_bool:
        return False, True
    if element.is_sub_byte:
        return bounds(element)
    limits = np.iinfo(element.numpy)
    return limits.min, limits.max
