"""The ways in which a fold combines elements."""

import math

import numpy as np

from rocfuse.elements.terms import Monoid
from rocfuse.types.datatypes import DType


def _least(dtype: DType) -> float:
    if dtype.is_float:
        return -math.inf
    return 0 if dtype.is_bool else int(np.iinfo(dtype.numpy).min)


def _greatest(dtype: DType) -> float:
    if dtype.is_float:
        return math.inf
    return 1 if dtype.is_bool else int(np.iinfo(dtype.numpy).max)


SUM = Monoid(lambda _: 0, lambda a, b: a + b)
PRODUCT = Monoid(lambda _: 1, lambda a, b: a * b)
MAXIMUM = Monoid(_least, lambda a, b: a.maximum(b))
MINIMUM = Monoid(_greatest, lambda a, b: a.minimum(b))
