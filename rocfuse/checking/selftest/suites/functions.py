"""Each function of one 16-bit float, on all 65,536 of them."""

from collections.abc import Iterator
from functools import partial

import ml_dtypes
import numpy as np

from rocfuse.checking.compare import Expectation
from rocfuse.checking.reference.evaluator import evaluate, expect
from rocfuse.checking.reference.rounding import converted, widened
from rocfuse.checking.selftest.graphs import graph, main_graph, single
from rocfuse.checking.selftest.op_cases import POINTWISE_ATTRIBUTES
from rocfuse.checking.selftest.op_variants import Attributes
from rocfuse.checking.selftest.recipe import Named, Recipe
from rocfuse.dialects.definition import Kind
from rocfuse.dialects.table import TABLE
from rocfuse.types.datatypes import Array, DType

_NOT_FUNCTIONS = ("hip.cast", "rocfuse.bit_cast", "rocfuse.formula")


def cases() -> Iterator[Named]:
    for name, row in TABLE.items():
        is_unary = sum("?" not in operand for operand in row.inputs) == 1
        if row.kind != Kind.POINTWISE or not is_unary or name in _NOT_FUNCTIONS:
            continue
        for attributes in POINTWISE_ATTRIBUTES.get(name, [{}]):
            call = ",".join([name, *(f"{key}={value}" for key, value in attributes.items())])
            for dtype in (t for t in (DType.F16, DType.BF16) if t in row.dtypes):
                yield f"every-input/{call}/{dtype}", partial(_every_input, name, attributes, dtype)


@np.errstate(all="ignore")
def _every_input(name: str, attributes: Attributes, dtype: DType) -> Recipe:
    x = np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
    module = graph(single(name, **attributes), x)
    [allowed] = expect(main_graph(module), [x])
    if (allowed.low < allowed.high).any():
        wide = widened(x) * 1.0  # makes every NaN a quiet one, as C's pow tells the kinds apart
        in_f64 = graph(single(name, **attributes), wide)
        [truth] = evaluate(main_graph(in_f64), [wide])
        allowed = within_an_ulp(truth, dtype, allowed.unconstrained())
    return Recipe(module, [x], [allowed])


@np.errstate(all="ignore")
def within_an_ulp(truth: Array, dtype: DType, free: Array) -> Expectation:
    """Allow the numbers of `dtype` on either side of `truth`, or anything where it is `free`."""
    # Infinity stands for the power of two after the largest number, and for all beyond that.
    overflow = 2.0 ** ml_dtypes.finfo(dtype.numpy).maxexp  # type: ignore[no-untyped-call]
    truth = np.where(np.abs(truth) >= overflow, truth * np.inf, truth)
    nearest, infinity = converted(truth, dtype), np.array(np.inf, dtype.numpy)
    low = np.where(truth < widened(nearest), np.nextafter(nearest, -infinity), nearest)
    high = np.where(truth > widened(nearest), np.nextafter(nearest, infinity), nearest)
    return Expectation(nearest, np.where(free, -infinity, low), np.where(free, infinity, high))
