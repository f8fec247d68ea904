"""Multiplying OCP's E4M3 on a unit that has only FNUZ's, as gfx942 does.

A byte is worth half as much there, right up to OCP's 448, so the sums only need a factor. But 0x80
is -0 in OCP and NaN in FNUZ, and OCP's NaNs, 0x7F and 0xFF, are numbers in FNUZ.
"""

from functools import reduce

from rocfuse.elements.value import Value, select
from rocfuse.lowering.backends.backend import Backend
from rocfuse.types.datatypes import DType
from rocfuse.types.fp8 import SIGN

GAIN = 0.5
"""The factor by which the unit misreads an operand."""


def halved(_: Backend, run: Value) -> Value:
    """Guard elements that are all summed into the same results, so that one NaN serves for all."""
    whole, ones = (DType.UI8, 1) if run.lanes % 4 else (DType.UI32, 0x01010101)
    words = run.bitcast(whole) if ones == 1 else run.regrouped(whole)
    sizes = words & (SIGN - 1) * ones
    # Adding 0x7F carries into the sign's place unless the size is 0. Adding 1 does for a NaN.
    first, *rest = (words & sizes + (SIGN - 1) * ones | sizes).elements()
    nans = reduce(Value.__or__, (sizes + ones).elements()) & SIGN * ones
    guarded = Value.join([select(nans.differs(0), SIGN, first), *rest])
    return guarded.bitcast(run.dtype) if ones == 1 else guarded.regrouped(run.dtype)
