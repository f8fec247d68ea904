"""The ways in which a fold combines elements."""

from rocfuse.elements.terms import Monoid
from rocfuse.types.arrays import bounds

SUM = Monoid(lambda _: 0, lambda a, b: a + b)
PRODUCT = Monoid(lambda _: 1, lambda a, b: a * b)
MAXIMUM = Monoid(lambda dtype: bounds(dtype)[0], lambda a, b: a.maximum(b))
MINIMUM = Monoid(lambda dtype: bounds(dtype)[1], lambda a, b: a.minimum(b))
