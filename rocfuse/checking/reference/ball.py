"""Arithmetic that carries a bound on its own error.

A rule for a sum or a norm is written as its formula over Balls. It then gives both the f64 answer
and how far from it a kernel may land that takes the same steps, in any order, in f32.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rocfuse.types.datatypes import Array, DType

FUNCTION_ULPS = 4
"""The error of an f32 or f64 function other than `+ - * /` and `sqrt`."""


@dataclass(frozen=True, eq=False)
class Ball:
    value: Array
    error: Array
    """Absolute, of the value's shape. Infinite where nothing is known, not even that it is no NaN.
    A value of inf or NaN with a finite error is certain."""
    precision: DType
    """The type that a kernel computes in."""

    __array_ufunc__ = None  # so that `array * ball` comes here

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def magnitude(self) -> Array:
        return _magnitude(self.value)

    def moved(self, move: Callable[[Array], Array]) -> Ball:
        """The ball after a function that only copies elements and adds zeros."""
        return Ball(move(self.value), move(self.error), self.precision)

    def reshape(self, shape: Sequence[int]) -> Ball:
        return self.moved(lambda x: x.reshape(shape))

    def flushed_below(self, least: float) -> Ball:
        """Widen the ball so that anything smaller than `least` may be taken for zero."""
        size = self.magnitude
        error = np.where(size - self.error < least, np.maximum(self.error, size), self.error)
        return Ball(self.value, error, self.precision)

    def __neg__(self) -> Ball:
        return Ball(-self.value, self.error, self.precision)

    def __abs__(self) -> Ball:
        return Ball(np.abs(self.value), self.error, self.precision)

    def __add__(self, other: Operand) -> Ball:
        other = self._lifted(other)
        return self._rounded(self.value + other.value, self.error + other.error)

    def __sub__(self, other: Operand) -> Ball:
        return self + -self._lifted(other)

    def __mul__(self, other: Operand) -> Ball:
        other = self._lifted(other)
        error = self.error * (other.magnitude + other.error) + self.magnitude * other.error
        return self._rounded(self.value * other.value, error)

    def __truediv__(self, other: Operand) -> Ball:
        return self * self._lifted(other).reciprocal()

    def reciprocal(self) -> Ball:
        inverse = self.through(np.reciprocal, ulps=2)
        has_pole = (self.error > 0) & (np.abs(self.value) <= self.error)
        return Ball(inverse.value, np.where(has_pole, np.inf, inverse.error), self.precision)

    def exp(self) -> Ball:
        # The hardware has exp2, so the argument is scaled, and rounded, first.
        return (self * 1.0).through(np.exp)

    def power(self, exponent: float) -> Ball:
        """The base must be a quantity that cannot be negative."""
        ulps = FUNCTION_ULPS + np.abs(exponent * _magnitude(np.log(self.value)))
        return self.through(lambda x: np.maximum(x, 0) ** exponent, ulps)

    def sqrt(self) -> Ball:
        """The argument must be a quantity that cannot be negative."""
        return self.through(lambda x: np.sqrt(np.where(self.value < 0, x, np.maximum(x, 0))), 2)

    def through(
        self, monotone: Callable[[Array], Array], ulps: Array | float = FUNCTION_ULPS
    ) -> Ball:
        value = monotone(self.value)
        ends = monotone(self.value - self.error), monotone(self.value + self.error)
        error = np.maximum(*(distance(value, end) for end in ends))
        return self._rounded(value, np.where(np.isinf(self.error), np.inf, error), ulps)

    def sum(self, axes: tuple[int, ...]) -> Ball:
        """The summed axes are kept, with extent 1."""
        return self.summed_by(lambda x: x.sum(axes, keepdims=True), self._count(axes))

    def summed_by(self, fold: Callable[[Array], Array], count: int) -> Ball:
        """`fold` of the ball, each element of which is a sum of at most `count` elements."""
        return self._summed(fold(self.value), fold(self.magnitude), fold(self.error), count)

    def mean(self, axes: tuple[int, ...]) -> Ball:
        return self.sum(axes) / self._count(axes)

    def product(self, axes: tuple[int, ...]) -> Ball:
        return self.multiplied_by(lambda x: x.prod(axes, keepdims=True), self._count(axes))

    def multiplied_by(self, fold: Callable[[Array], Array], count: int) -> Ball:
        """`fold` of the ball, each element of which is a product of at most `count` elements."""
        size, limits = self.magnitude, np.finfo(self.precision.numpy)
        # Whatever the order, no partial product is larger than this.
        peak = fold(np.maximum(size + self.error, 1))
        error = fold(size + self.error) - fold(size)
        may_underflow = fold(np.where(size > 0, np.minimum(size, 1), 1)) < limits.smallest_normal
        error = error + np.where(may_underflow, peak * float(limits.smallest_normal), 0)
        error = np.where(peak > limits.max, np.inf, error)
        return self._rounded(fold(self.value), error, count)

    def maximum(self, axes: tuple[int, ...]) -> Ball:
        value, low, high = (
            x.max(axes, keepdims=True, initial=-np.inf)
            for x in (self.value, self.value - self.error, self.value + self.error)
        )
        error = np.maximum(distance(value, low), distance(value, high))
        error = np.where(np.isinf(self.error).any(axes, keepdims=True), np.inf, error)
        return Ball(value, error + either_zero(value), self.precision)

    def contracted(
        self, other: Ball, bilinear: Callable[[Array, Array], Array], depth: int
    ) -> Ball:
        """`bilinear(self, other)`, each element of which is a sum of `depth` products."""
        value = bilinear(self.value, other.value)
        mine, theirs = self.magnitude, other.magnitude
        error = np.zeros_like(value)
        if self.error.any():
            error += bilinear(self.error, theirs + other.error)
        if other.error.any():
            error += bilinear(mine, other.error)
        return self._summed(value, bilinear(mine, theirs), error, depth)

    def _count(self, axes: tuple[int, ...]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def _lifted(self, other: Operand) -> Ball:
        if isinstance(other, Ball):
            return other
        value = np.asarray(other, np.float64)
        return Ball(value, np.zeros_like(value), self.precision)

    def _rounded(self, value: Array, error: Array, ulps: Array | float = 1) -> Ball:
        limits, size = np.finfo(self.precision.numpy), _magnitude(value)
        error = error + (size + error) * (ulps * float(limits.eps)) + float(limits.smallest_normal)
        return Ball(value, np.where(size + error <= limits.max, error, np.inf), self.precision)

    def _summed(self, value: Array, magnitude: Array, error: Array, count: int) -> Ball:
        """The worst case, `count` ulps of the terms' total magnitude, would hide a lost term.

        Rounding errors grow as a random walk, except that adding much the same term again and
        again rounds the same way each time. Long sums are split, so neither grows for ever.
        """
        limits, run = np.finfo(self.precision.numpy), min(count, 4096)
        error = error + magnitude * ((1 + math.sqrt(run)) * float(limits.eps))
        return self._rounded(value, np.where(magnitude <= limits.max, error, np.inf), run / 4)


Operand = Ball | Array | float


def distance(a: Array, b: Array) -> Array:
    """0 between equal infinities or two NaNs, and infinite between a NaN and a number."""
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0.0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))


def either_zero(value: Array) -> Array:
    """An error that leaves open nothing but the sign of a zero."""
    return np.where(value == 0, np.finfo(np.float64).smallest_subnormal, 0.0)


def _magnitude(value: Array) -> Array:
    return np.where(np.isfinite(value), np.abs(value), 0.0)
