"""Keeping subnormals on a matrix unit that takes them for zero.

Operands are *guarded* on their way to the unit, which then has nothing to flush. An element that
cannot be guarded becomes infinite or NaN, and so does every sum that it is a part of. A wave that
ends up with such a sum starts again with f32 instructions, which keep subnormals.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce

from rocfuse.elements.convert import convert
from rocfuse.elements.index import Index, Mask, Var
from rocfuse.elements.value import Value, fma, select
from rocfuse.lowering.backends.backend import Backend
from rocfuse.lowering.emit.evaluator import Evaluator, Point
from rocfuse.lowering.emit.lanes import lane_variable
from rocfuse.lowering.emit.thread import Thread
from rocfuse.lowering.tile.instructions import multiply
from rocfuse.lowering.tile.operands import Operand
from rocfuse.targets.architectures import Architecture
from rocfuse.targets.matrix_units import SINGLES, MatrixUnit, mfma
from rocfuse.types.datatypes import DType

_F16_GAIN = 2.0**10
"""This makes the least f16 normal, and one of 64 or more infinite. No product is under 2^-28."""
_LEAST_BF16 = (127 - 56) << 7
"""The bits of 2^-56. Products of such numbers, and so their sums, are multiples of 2^-126."""
_TWO_NANS = -1


def needs_guard(dtype: DType, target: Architecture, fast: bool) -> bool:
    return target.flushes_narrow_floats and dtype.is_narrow_float and not fast


def gain(dtype: DType) -> float:
    """The factor by which guarding multiplies an operand."""
    return _F16_GAIN if dtype is DType.F16 else 1.0


def guarded(backend: Backend, run: Value) -> Value:
    """Guard elements that are all summed into the same results, so that one NaN serves for all."""
    if run.dtype is DType.F16:
        return run * _F16_GAIN
    # bf16 has no packed multiply, and ordinary data is nowhere near its subnormals.
    # Times -2, the bits lose their sign, zero stays the least, and tiny numbers are the greatest.
    keys = run.bitcast(DType.UI16) * backend.opaque(Value.constant(-2, DType.UI16))
    while keys.lanes % 4 == 0:
        keys = keys.slice(0, keys.lanes // 2).maximum(keys.slice(keys.lanes // 2, keys.lanes // 2))
    is_tiny = reduce(Value.maximum, keys.elements()) > 2**16 - 2 * _LEAST_BF16
    if run.lanes % 4:
        return select(is_tiny, math.nan, run)
    first, *rest = run.regrouped(DType.I32).elements()
    return Value.join([select(is_tiny, _TWO_NANS, first), *rest]).regrouped(run.dtype)


def guarded_by_nan(backend: Backend, run: Value) -> Value:
    """Guard with NaN alone, since an infinite attention score could pass for a hidden key."""
    run = guarded(backend, run)
    return fma(run, 0.0, run) if run.dtype is DType.F16 else run


def any_spoiled(thread: Thread, sums: Sequence[Value]) -> Mask:
    """The mask holds if one of them is infinite or NaN, in any lane of the wave."""
    total = reduce(Value.__add__, reduce(Value.__add__, sums).elements())
    return thread.in_any_lane((total * 0.0).differs(0.0))


def redone(
    thread: Thread,
    when: Mask,
    state: list[Value],
    start: list[Value],
    loop: Callable[[list[Value]], list[Value]],
) -> list[Value]:
    """Return `loop(start)` where the mask holds, and `state` elsewhere."""

    def again() -> list[Value]:
        # Unless the new state seems to come from the old, LLVM finds registers for both.
        always = thread.backend.opaque(Value.constant(1, DType.I32)).differs(0)
        return loop([select(always, new, old) for new, old in zip(start, state)])

    return thread.branch(when, state, again, state.copy)


def read_past_lds(
    evaluator: Evaluator,
    x: Operand,
    corner: Mapping[Var, Index],
    row: Index,
    k: Index,
    unit: MatrixUnit,
) -> Value:
    """Load this lane's part of the matrix at (`row`, `k`) from `corner`, unguarded.

    `unit` is an MFMA, which gives a lane the same run of K of either operand.
    """
    (i, j), lane = unit.a(evaluator.thread.lane, 0), lane_variable(unit.a_slots)
    place = {x.row: corner[x.row] + row + i, x.k: corner[x.k] + k + j + lane.index}
    return x.value(evaluator, Point({**corner, **place}, lane))


def multiply_in_f32(backend: Backend, unit: MatrixUnit, a: Value, b: Value, d: Value) -> Value:
    """Multiply the same fragments, a slot at a time, at a quarter of the rate."""
    wide = mfma(unit.m, unit.k // unit.a_slots, SINGLES)
    a, b = convert(a, DType.F32), convert(b, DType.F32)
    return multiply(backend, wide.swapped() if unit.is_swapped else wide, a, b, d)
