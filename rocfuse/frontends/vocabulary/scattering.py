"""Writing to places that a tensor names.

A kernel computes each output element on its own, so every place asks which updates land on it.
With a few updates it looks at each. Otherwise they are sorted by place, which keeps those of one
place in order, and it searches them. No atomics are involved, so every run gives the same bits.
"""

import math
from abc import ABC, abstractmethod

import numpy as np

from rocfuse.dialects.ops.rules import require
from rocfuse.frontends.vocabulary.folding import MOST_ELEMENTS
from rocfuse.frontends.vocabulary.operations import (
    along,
    cast,
    expand,
    iota,
    narrow,
    never_empty,
    pad,
    positions,
    reduce,
    reshape,
    run,
    take,
    unsqueeze,
    update,
    where,
)
from rocfuse.frontends.vocabulary.ordering import search, sort
from rocfuse.frontends.vocabulary.reductions import COMBINERS, identity, segmented_scan
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import possibly, surely, symbols_in

SCATTER_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "max", "min": "min", "mean": "sum"}

_MOST_COMPARED = 8
"""A thread compares this many indices with its place sooner than a sort could be launched."""


class _Landings(ABC):
    """Which updates land on each place. Both run along `axis`."""

    @abstractmethod
    def last(self) -> Tensor:
        """The last update that lands on each place, or -1."""

    @abstractmethod
    def total(self, kind: str, updates: Tensor) -> Tensor: ...

    @abstractmethod
    def count(self, dtype: DType) -> Tensor: ...


class _Compared(_Landings):
    def __init__(self, indices: Tensor, extent: int, axis: int) -> None:
        self.axis = axis
        self.hits = unsqueeze(indices, axis).equals(along(iota(extent), axis, indices.rank + 1))

    def last(self) -> Tensor:
        return self._over_updates("max", where(self.hits, positions(self.hits, self.axis + 1), -1))

    def total(self, kind: str, updates: Tensor) -> Tensor:
        landed = where(self.hits, unsqueeze(updates, self.axis), identity(kind, updates.dtype))
        return self._over_updates(kind, landed)

    def count(self, dtype: DType) -> Tensor:
        return self._over_updates("sum", cast(self.hits, dtype))

    def _over_updates(self, kind: str, x: Tensor) -> Tensor:
        return reduce(kind, x, [self.axis + 1], keep=False)


class _Sorted(_Landings):
    def __init__(self, indices: Tensor, extent: int, axis: int) -> None:
        dtype, self.axis = DType.I32 if surely(extent < 2**31) else DType.I64, axis
        self.keys, self.order = sort(cast(indices, dtype), axis)
        shape = [extent if n == axis else 1 for n in range(indices.rank)]
        self.places = reshape(cast(run(extent, 0, 1), dtype), shape)
        self.end = search(self.keys, self.places, axis, inclusive=True)
        # With no key up to a place, this reads the last key, which is then not that place either.
        self.is_hit = self._at_last(self.keys).equals(self.places)

    def last(self) -> Tensor:
        return where(self.is_hit, self._at_last(self.order), -1)

    def total(self, kind: str, updates: Tensor) -> Tensor:
        keys, axis = self.keys, self.axis
        starts = ~keys.equals(narrow(pad(keys, axis, 1, 0), axis, 0, keys.shape[axis]))
        totals = segmented_scan(kind, _picked(updates, self.order, axis), axis, starts)
        return where(self.is_hit, self._at_last(totals), identity(kind, updates.dtype))

    def count(self, dtype: DType) -> Tensor:
        return cast(self.end - search(self.keys, self.places, self.axis), dtype)

    def _at_last(self, x: Tensor) -> Tensor:
        return _picked(x, self.end - 1, self.axis)


def _picked(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take`, with the indices broadcast over the other axes."""
    shape = (*x.shape[:axis], indices.shape[axis], *x.shape[axis + 1 :])
    return take(x, expand(indices, shape), axis)


def _landings(indices: Tensor, extent: int, axis: int) -> _Landings:
    is_few = surely(indices.shape[axis] <= _MOST_COMPARED)
    return (_Compared if is_few else _Sorted)(indices, extent, axis)


def _last_update(indices: Tensor, extent: int, axis: int) -> Tensor:
    shape = (*indices.shape[:axis], extent, *indices.shape[axis + 1 :])
    if indices.known is not None and not symbols_in(extent) and math.prod(shape) <= MOST_ELEMENTS:
        last = np.full(shape, -1, np.int64)
        places = list(np.indices(indices.shape, sparse=True))
        update, places[axis] = places[axis], indices.known
        np.maximum.at(last, tuple(places), np.where(indices.known < 0, -1, update))
        return constant(last)
    return _landings(indices, extent, axis).last()


def scatter(x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str) -> Tensor:
    """`updates` has the shape of `x` but for `axis`. `indices` broadcasts to it; -1 is nowhere."""
    extent = x.shape[axis]
    if updates.size == 0 or x.size == 0:
        return x
    indices, updates = never_empty(indices, axis, -1), never_empty(updates, axis)
    if reduction == "none":
        last = _last_update(indices, extent, axis)
        return where(last < 0, x, _picked(updates, last, axis))
    kind, landings = SCATTER_REDUCTIONS[reduction], _landings(indices, extent, axis)
    wide = x.dtype.widened
    if x.dtype.is_bool:
        kind, wide = {"sum": "max", "prod": "min"}.get(kind, kind), DType.UI8
    if reduction == "mean" and not wide.is_float:
        wide = DType.I64 if wide.is_signed else DType.UI64
    total = apply(COMBINERS[kind], cast(x, wide), landings.total(kind, cast(updates, wide)))
    if reduction == "mean":
        count = landings.count(wide) + 1
        # The mean of integers is rounded down.
        total = (total if wide.is_float else total - apply("hip.mod", total, count)) / count
    return cast(total, x.dtype)


def scatter_rows(x: Tensor, places: Tensor, rows: Tensor, axis: int) -> Tensor:
    """`scatter` for a vector of places, in a form that writes no more than the rows."""
    if possibly(places.size > 1):  # of the rows for one place, only the last may be written
        last = _last_update(never_empty(places, 0, -1), x.shape[axis], 0)
        places = where(take(last, places, 0).equals(iota(places.size)), places, -1)
    return update(
        x, rows, reshape(places, [places.size if n == axis else 1 for n in range(x.rank)]), axis
    )


def scatter_elements(
    x: Tensor, places: Tensor, updates: Tensor, axis: int, reduction: str
) -> Tensor:
    """`places` has the shape of `updates`, which may be narrower than `x` along the other axes."""
    for other in (other for other in range(x.rank) if other != axis):
        missing = x.shape[other] - places.shape[other]
        require(missing >= 0, "has indices wider than its data")
        places, updates = pad(places, other, 0, missing, -1), pad(updates, other, 0, missing)
    return scatter(x, places, updates, axis, reduction)
