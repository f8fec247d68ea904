"""Sorting, and searching what is sorted. NaN is above every number, and the zeros are equal."""

import numpy as np

from rocfuse.dialects.ops.ordered import SEARCH, SORT
from rocfuse.frontends.vocabulary.folding import MOST_ELEMENTS
from rocfuse.frontends.vocabulary.operations import take
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, apply_all, integers
from rocfuse.types.arrays import widened


def sort(
    x: Tensor, axis: int, descending: bool = False, count: int | None = None
) -> tuple[Tensor, Tensor]:
    """The first `count` elements in order, and where they were. Equal ones keep their order."""
    part = {} if count is None else {"count": count}
    values, places = apply_all(SORT, x, axis=axis, descending=descending, **part)
    if x.known is None or x.size > MOST_ELEMENTS or places.type.symbols:
        return values, places
    ranks = np.unique(widened(x.known), return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if descending else ranks, axis, kind="stable")
    places = integers(order.take(np.arange(places.shape[axis]), axis))
    return take(x, places, axis), places


def search(keys: Tensor, values: Tensor, axis: int, inclusive: bool = False) -> Tensor:
    """For each value, how many of the sorted keys are less, or if `inclusive`, no greater."""
    return apply(SEARCH, keys, values, axis=axis, inclusive=inclusive)
