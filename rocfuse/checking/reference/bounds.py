"""Applying a rule to inputs that are known only to within a range.

A kernel may be an ulp off in `exp` and then take the floor, or subtract something close. So each
value travels with its bounds, and a result is allowed just the error that its own inputs explain.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from rocfuse.checking.compare import Expectation, extremes, in_order
from rocfuse.checking.reference.ball import Ball, distance, either_zero
from rocfuse.checking.reference.rounding import converted, is_float, widened
from rocfuse.checking.reference.rule import Outcome, ReferenceNode, ReferenceRule
from rocfuse.types.datatypes import FLOATS, Array, DType

Inputs = Sequence[Expectation | None]
Range = tuple[Array, Array]
T = TypeVar("T")


def apply_pointwise(rule: ReferenceRule, node: ReferenceNode, inputs: Inputs) -> list[Expectation]:
    wide = _each(inputs, lambda x: x.moved(widened))
    [centre] = _results(rule, node, _each(wide, lambda x: x.value))
    if all(x is None or x.is_exact for x in inputs):
        return [centre]

    def ranges() -> Iterator[Range]:
        for corner in itertools.product(*map(_probes, wide)):
            [result] = _results(rule, node, corner)
            yield result.low, result.high
        for mask, value in rule.reaches(node, *wide) if rule.reaches else ():
            reached = np.where(mask, value, widened(centre.value))
            outcome = node.function(reached) if is_float(reached) else reached
            extra = _settled(outcome, node, node.result.dtype)
            yield np.where(mask, extra.low, centre.low), np.where(mask, extra.high, centre.high)

    result = _hull(centre, ranges())
    for x in inputs:
        if x and not x.is_exact and x.value.dtype.kind in "iu":
            # Integer ops wrap, so the ends of a range say nothing of what lies between.
            result = _freed(result, (x.low != x.high) & (x.low + 1 != x.high))
    return [result]


def apply_view(
    rule: ReferenceRule, node: ReferenceNode, inputs: Inputs, indices: int | None
) -> list[Expectation]:
    """`indices` numbers the input, if any, that says where the first one's elements come from."""

    def move(arrays: Iterable[Array | None]) -> Array:
        return np.asarray(rule.compute(node, *arrays))

    values = _each(inputs, lambda x: x.value)
    if all(x is None or x.is_exact for x in inputs):
        return [Expectation.exactly(move(values))]
    lows, highs = _each(inputs, lambda x: widened(x.low)), _each(inputs, lambda x: widened(x.high))
    result = Expectation(move(values), move(lows), move(highs))
    if indices is None or (data := inputs[0]) is None:
        return [result]
    places = np.arange(data.value.size).reshape(data.value.shape)
    return [_freed(result, move([places, *lows[1:]]) != move([places, *highs[1:]]))]


def apply_to_balls(rule: ReferenceRule, node: ReferenceNode, inputs: Inputs) -> list[Expectation]:
    def attempt(end: str) -> list[Expectation]:
        arguments = _each(
            inputs, lambda x: _ball(x, node.precision) if is_float(x.value) else getattr(x, end)
        )
        return _results(rule, node, arguments)

    results = attempt("value")
    if any(x and not x.is_exact and not is_float(x.value) for x in inputs):
        # Integers have no Ball. Whatever a doubtful one is seen to affect is left open.
        for end in ("low", "high"):
            results = [_freed(a, a.value != b.value) for a, b in zip(results, attempt(end))]
    return results


def _each(inputs: Inputs, function: Callable[[Expectation], T]) -> list[T | None]:
    return [None if x is None else function(x) for x in inputs]


def _results(
    rule: ReferenceRule, node: ReferenceNode, arguments: Iterable[object]
) -> list[Expectation]:
    outcomes = rule.compute(node, *arguments)
    listed = outcomes if isinstance(outcomes, tuple) else (outcomes,)
    return [_settled(x, node, result.dtype) for x, result in zip(listed, node.results)]


def _settled(outcome: Outcome, node: ReferenceNode, dtype: DType) -> Expectation:
    """Round the outcome to the result type."""
    if isinstance(outcome, Expectation):
        return outcome
    unrounded = np.asarray(outcome.value if isinstance(outcome, Ball) else outcome)
    value = converted(unrounded, dtype)
    may_stay_wide = node.fast and dtype in FLOATS
    if isinstance(outcome, Ball) and outcome.error.any():
        error = outcome.error
    elif may_stay_wide:
        error = np.zeros(unrounded.shape)
    else:
        return Expectation.exactly(value)
    if may_stay_wide:
        error = error + either_zero(unrounded)
    ends = unrounded - error, np.where(error == 0, unrounded, unrounded + error)
    low, high = (widened(converted(end, dtype)) for end in ends)
    result = Expectation(value, low, high)
    if may_stay_wide:
        in_registers = [widened(converted(end, dtype.widened)) for end in ends]
        result = _hull(result, [ends, (in_registers[0], in_registers[1])])
    return _freed(result, ~np.isfinite(error))


def _ball(x: Expectation, precision: DType) -> Ball:
    value = widened(x.value)
    if x.is_exact:
        return Ball(value, np.broadcast_to(0.0, value.shape), precision)
    return Ball(value, np.maximum(distance(value, x.low), distance(value, x.high)), precision)


def _probes(x: Expectation | None) -> list[Array | None]:
    """The inputs at which an op that is monotone on each side of 0 takes its extremes."""
    if x is None or x.is_exact:
        return [None if x is None else x.value]
    probes: list[Array | None] = [x.low, x.high]
    if is_float(x.value):
        for zero in (np.array(-0.0), np.array(0.0)):
            inside = ~in_order(zero, x.low) & ~in_order(x.high, zero) & ~np.isnan(x.low)
            if inside.any():
                probes.append(np.where(inside, zero, x.value))
        if (free := x.unconstrained()).any():
            probes.append(np.where(free, np.nan, x.value))
    return probes


def _hull(start: Expectation, ranges: Iterable[Range]) -> Expectation:
    low, high = widened(start.low), widened(start.high)
    if not is_float(low):
        for other_low, other_high in ranges:
            low, high = np.minimum(low, other_low), np.maximum(high, other_high)
        return Expectation(start.value, low, high)
    is_nan = np.isnan(low)
    may_be_either = np.zeros_like(is_nan)
    for other_low, other_high in ((widened(a), widened(b)) for a, b in ranges):
        may_be_either = may_be_either | (np.isnan(other_low) != is_nan)
        low = np.where(in_order(other_low, low), other_low, low)
        high = np.where(in_order(high, other_high), other_high, high)
    return _freed(Expectation(start.value, low, high), may_be_either)


def _freed(x: Expectation, where: Array) -> Expectation:
    """Allow any value in the masked places."""
    if not where.any():
        return x
    low, high = widened(x.low), widened(x.high)
    least, greatest = (np.array(end, low.dtype) for end in extremes(low.dtype))
    return Expectation(x.value, np.where(where, least, low), np.where(where, greatest, high))
