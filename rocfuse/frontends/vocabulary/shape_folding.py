"""Evaluating the ops of a shape subgraph, whose elements are expressions over the symbols.

The arrays hold objects: an extent for an integer or a boolean, and a `Real` for a float.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rocfuse.dialects.definition import Kind, Op
from rocfuse.dialects.ops.rules import decided
from rocfuse.frontends.conditions import in_runs, require_of_runs
from rocfuse.frontends.vocabulary import folding
from rocfuse.types import arrays
from rocfuse.types.datatypes import Array, DType
from rocfuse.types.extents.atoms import LARGEST
from rocfuse.types.extents.symbolic import greatest, least, possibly, surely, symbols_in, terms_of

MOST_ELEMENTS = 64
"""This is enough for the pads of a tensor of any rank."""

_LARGEST_EXACT = 2**24
_LARGEST_FACTOR = 2**10
"""A float such as 0.7 has so many digits that its product with any extent is rounded."""


class _NoExpression(Exception):
    """The op has no symbolic result, so a kernel must compute it."""


@dataclass(frozen=True)
class Real:
    """A quotient. Its f32 value has the same floor and ceiling if all of `held` are small."""

    numerator: int
    denominator: int = 1
    held: tuple[int, ...] = ()

    @property
    def is_exact(self) -> bool:
        """Whether the float is the quotient itself, so that arithmetic can go on."""
        return not symbols_in(self.denominator) and self.denominator.bit_count() == 1

    def checked(self) -> "Real":
        complaint = "computes a shape in floats that may be rounded"
        for n in (self.numerator, *self.held):
            require_of_runs(n <= _LARGEST_EXACT, complaint)
            require_of_runs(n >= -_LARGEST_EXACT, complaint)
        return self


def fold(op: Op, inputs: Sequence[Array]) -> Array | None:
    """An array of plain numbers if no symbol is left in it, and None if a kernel must run."""
    if max(op.result.size, *(x.size for x in inputs)) > MOST_ELEMENTS:
        return None
    try:
        result = np.asarray(_evaluate(op, inputs), object).reshape(op.result.shape)
    except _NoExpression:
        return None
    dtype = op.result.dtype
    if not dtype.is_float:
        if symbols_in(*result.flat):
            return result
        wrapped = [n % 2**64 for n in result.flat]
        return np.array(wrapped, np.uint64).astype(dtype.numpy).reshape(result.shape)
    if any(symbols_in(x.numerator, x.denominator, *x.held) for x in result.flat):
        return result
    if any(abs(n) > _LARGEST_EXACT for x in result.flat for n in x.held):
        return None
    return np.asarray(_each(lambda x: x.numerator / x.denominator, result), dtype.numpy)


def lifted(array: Array) -> Array | None:
    """Convert plain numbers to this module's elements, or return None."""
    try:
        return _lifted(array)
    except _NoExpression:
        return None


def _lifted(array: Array) -> Array:
    if array.dtype == object:
        return array
    return _each(_real if DType.of(array.dtype).is_float else int, array)


def _real(number: float) -> Real:
    if not math.isfinite(number):
        raise _NoExpression
    numerator, denominator = float(number).as_integer_ratio()
    if denominator > _LARGEST_FACTOR:
        raise _NoExpression
    return Real(numerator, denominator)


def _each(function: Callable[..., Any], *arrays: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _evaluate(op: Op, inputs: Sequence[Array]) -> Any:
    if op.result.dtype.is_float and op.result.dtype.bits < 32:
        raise _NoExpression
    if op.kind is Kind.POINTWISE:
        result = _each(_pointwise(op), *map(_lifted, inputs))
    elif op.name == "tensor.concat":
        return np.concatenate(list(map(_lifted, inputs)), op["dim"])
    elif any(x.dtype == object for x in inputs[1:]):
        raise _NoExpression
    elif op.name in _REDUCTIONS and op.definition.rows and not op.result.dtype.is_float:
        result = inputs[0]
        for axis in op.definition.rows(op).axes:
            result = np.frompyfunc(_REDUCTIONS[op.name], 2, 1).reduce(result, axis, keepdims=True)
    elif op.name in folding.MOVES:
        return folding.MOVES[op.name](op, *inputs)
    else:
        raise _NoExpression
    dtype = op.result.dtype
    return result if dtype.is_float else _each(lambda n: _held_in(dtype, in_runs(n)), result)


def _held_in(dtype: DType, n: int) -> int:
    """Fit `n` in `dtype`. A plain number wraps around, but an expression must not overflow."""
    low, high = map(int, arrays.bounds(dtype))
    if not symbols_in(n):
        return (int(n) - low) % (high - low + 1) + low
    is_i64 = dtype.is_signed and dtype.bits == 64
    if is_i64 and max(map(abs, terms_of(n).values())) <= LARGEST:
        return n  # no tensor has 2**63 elements, so it is taken to hold any product of extents
    for condition in (n >= low, n <= high):
        if (is_i64 or dtype.bits < 32) and not surely(condition):
            raise _NoExpression
        require_of_runs(condition, f"computes an extent that {dtype} cannot hold")
    return n


def _pointwise(op: Op) -> Callable[..., Any]:
    source, target = op.types[-1].dtype, op.result.dtype
    if op.name == "hip.cast":
        return lambda x: _cast(x, source, target)
    if op.name == "hip.mod" and not source.is_float:
        return remainder if op["fmod"] else _modulus
    functions = _OF_REALS if source.is_float else _OF_INTEGERS
    if op.name not in functions:
        raise _NoExpression
    return functions[op.name]


def _cast(x: Any, source: DType, target: DType) -> Any:
    if target.is_float:
        return x if source.is_float else Real(x, held=(x,))
    if target.is_bool:
        return 1 - equal(x.checked().numerator if source.is_float else x, 0)
    return truncated(x.checked().numerator, x.denominator) if source.is_float else x


def less(a: int, b: int) -> int:
    return least(greatest(b - a, 0), 1)


def equal(a: int, b: int) -> int:
    return 1 - less(a, b) - less(b, a)


def select(condition: int, a: int, b: int) -> int:
    """A choice by comparing the two is spelled so that more can be proved of it."""
    simpler = {
        equal(a, b): b,
        1 - equal(a, b): a,
        **dict.fromkeys((less(a, b), less(a, b + 1), 1 - less(b, a)), least(a, b)),
        **dict.fromkeys((less(b, a), less(b, a + 1), 1 - less(a, b)), greatest(a, b)),
    }
    general = b + condition * (a - b)
    return simpler.get(condition, general) if symbols_in(condition) else general


def _is_negative(divisor: int) -> bool:
    if divisor == 0:
        raise _NoExpression
    return decided(divisor < 0)


def truncated(a: int, b: int) -> int:
    if _is_negative(b):
        a, b = -a, -b
    if not possibly(a < 0) or a % b == 0:
        return a // b
    return greatest(a, 0) // b - greatest(-a, 0) // b


def remainder(a: int, b: int) -> int:
    return a - truncated(a, b) * b


def _modulus(a: int, b: int) -> int:
    return -(-a % -b) if _is_negative(b) else a % b


def _of_exact(function: Callable[[int, int, int, int], tuple[int, int]]) -> Callable[..., Real]:
    def rule(x: Real, y: Real) -> Real:
        if not (x.is_exact and y.is_exact):
            raise _NoExpression
        top, bottom = function(x.numerator, x.denominator, y.numerator, y.denominator)
        sign = -1 if _is_negative(bottom) else 1
        return Real(sign * top, sign * bottom, (*dict.fromkeys((*x.held, *y.held, top)),))

    return rule


_OF_INTEGERS: dict[str, Callable[..., int]] = {
    "hip.add": operator.add,
    "hip.sub": operator.sub,
    "hip.mul": operator.mul,
    "hip.div": truncated,
    "hip.neg": operator.neg,
    "hip.abs": lambda x: greatest(x, -x),
    "hip.min": least,
    "hip.max": greatest,
    "hip.equal": equal,
    "hip.less": less,
    "rocfuse.less_equal": lambda a, b: less(a, b + 1),
    "hip.not": lambda x: 1 - x,
    "hip.and": least,
    "hip.or": greatest,
    "hip.where": select,
}
_OF_REALS: dict[str, Callable[..., Real]] = {
    "hip.add": _of_exact(lambda a, b, c, d: (a * d + c * b, b * d)),
    "hip.sub": _of_exact(lambda a, b, c, d: (a * d - c * b, b * d)),
    "hip.mul": _of_exact(lambda a, b, c, d: (a * c, b * d)),
    "hip.div": _of_exact(lambda a, b, c, d: (a * d, b * c)),
    "hip.floor": lambda x: Real(x.numerator // x.denominator, held=x.held),
    "hip.ceil": lambda x: Real(-(-x.numerator // x.denominator), held=x.held),
}
_REDUCTIONS = {
    f"hip.reduce_{kind}": _OF_INTEGERS[f"hip.{combiner}"]
    for kind, combiner in (("sum", "add"), ("prod", "mul"), ("min", "min"), ("max", "max"))
}
