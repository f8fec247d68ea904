"""What a reference rule is given, and what it may give back."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from rocfuse.checking.compare import Expectation, extremes
from rocfuse.checking.reference.ball import FUNCTION_ULPS, Ball
from rocfuse.checking.reference.rounding import ulp
from rocfuse.types.datatypes import Array, DType, TensorType


@dataclass(frozen=True)
class ReferenceNode:
    """One op, without its inputs."""

    attributes: Mapping[str, Any]
    results: tuple[TensorType, ...]
    precision: DType
    """The type that a kernel computes this op in."""
    fast: bool
    """Whether the kernel was compiled with `numerics="fast"`."""

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    @property
    def result(self) -> TensorType:
        return self.results[0]

    def near(self, value: Array, ulps: Array | float, plus: Array | float = 0.0) -> Ball:
        """Allow `value` an error of `ulps` in the working precision, plus an absolute one."""
        error = ulps * ulp(value, self.precision) + plus
        return Ball(value, np.where(np.isfinite(value), error, 0.0), self.precision)

    def function(self, value: Array, ulps: Array | float = 0, plus: Array | float = 0.0) -> Ball:
        """Allow `value` the documented error of a function, plus `ulps` and `plus`."""
        if self.result.dtype.is_narrow_float:
            # Rounding to the result adds the other half of the one ulp that is allowed.
            return self.near(value, ulps, plus + ulp(value, self.result.dtype) / 2)
        return self.near(value, FUNCTION_ULPS + ulps, plus)

    def product(
        self,
        a: Ball,
        b: Ball,
        bilinear: Callable[[Array, Array], Array],
        depth: int,
        dtype: DType | None = None,
    ) -> Ball:
        """Contract as a unit for `dtype` does. Under `fast` it may flush 16-bit subnormals."""
        dtype = dtype or self.result.dtype
        if not (self.fast and dtype.is_narrow_float):
            return a.contracted(b, bilinear, depth)
        limits = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
        a, b = (x.flushed_below(float(limits.smallest_normal)) for x in (a, b))
        y = a.contracted(b, bilinear, depth)
        return Ball(y.value, y.error + depth * float(np.finfo(np.float32).tiny), y.precision)


Outcome = Array | Ball | Expectation
"""An exact answer, an approximate one, or a range. The evaluator rounds it to the result type."""

Reached = Iterable[tuple[Array, Array | float]]
"""Pairs of a mask and a value that the masked elements may take."""


@dataclass(frozen=True)
class ReferenceRule:
    """`compute(node, *inputs)`, in which an absent input is None.

    A view is given its inputs as they are, a pointwise op has its floats widened to f64, and any
    other op has them as Balls.
    """

    compute: Callable[..., Outcome | tuple[Outcome, ...]]
    reaches: Callable[..., Reached] | None = None
    """For a pointwise op that turns or jumps anywhere but at 0. Given the node and each input's
    Expectation, it names the results that trying the ends of those ranges would miss."""


def unspecified(value: Array, where: Array) -> Array | Expectation:
    """Expect `value`, but allow anything in the masked places."""
    if not where.any():
        return value
    least, greatest = (np.array(end, value.dtype) for end in extremes(value.dtype))
    return Expectation(value, np.where(where, least, value), np.where(where, greatest, value))
