"""Writing to places that a tensor names.

A kernel computes each output element on its own, so a scatter asks of every place which updates
land there. That cost is quadratic, hence a limit.
"""

import math

import numpy as np

from rocfuse.dialects.ops.rules import require
from rocfuse.frontends.vocabulary.folding import MOST_ELEMENTS
from rocfuse.frontends.vocabulary.operations import (
    along,
    cast,
    expand,
    iota,
    positions,
    reduce,
    take,
    unsqueeze,
    where,
)
from rocfuse.frontends.vocabulary.reductions import COMBINERS, identity
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import symbols_in

_MOST_COMPARISONS = 2**30

SCATTER_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "max", "min": "min", "mean": "sum"}


def require_affordable(comparisons: int) -> None:
    limit = f"would take {comparisons} comparisons, and at most {_MOST_COMPARISONS} are supported"
    require(comparisons <= _MOST_COMPARISONS, limit)


def landings(indices: Tensor, extent: int, axis: int) -> Tensor:
    """Whether each update lands on each place. Places run along `axis`, updates along the next."""
    require_affordable(indices.size * extent)
    indices = unsqueeze(indices, axis)
    return indices.equals(along(iota(extent), axis, indices.rank))


def _last_update(indices: Tensor, extent: int, axis: int) -> Tensor:
    """For each place along `axis`, the last update that lands on it, or -1."""
    shape = (*indices.shape[:axis], extent, *indices.shape[axis + 1 :])
    if indices.known is not None and not symbols_in(extent) and math.prod(shape) <= MOST_ELEMENTS:
        last = np.full(shape, -1, np.int64)
        places = list(np.indices(indices.shape, sparse=True))
        update, places[axis] = places[axis], indices.known
        np.maximum.at(last, tuple(places), np.where(indices.known < 0, -1, update))
        return constant(last)
    hits = landings(indices, extent, axis)
    return reduce("max", where(hits, positions(hits, axis + 1), -1), [axis + 1], keep=False)


def scatter(x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str) -> Tensor:
    """`updates` has the shape of `x` but for `axis`. `indices` broadcasts to it; -1 is nowhere."""
    extent = x.shape[axis]
    if updates.size == 0:
        return x
    if reduction == "none":
        last = _last_update(indices, extent, axis)
        return where(last < 0, x, take(updates, expand(last, x.shape), axis))
    require_affordable(updates.size * extent)
    kind, hits = SCATTER_REDUCTIONS[reduction], landings(indices, extent, axis)
    if x.dtype.is_bool:
        kind = {"sum": "max", "prod": "min"}.get(kind, kind)
    wide = x.dtype.widened
    if reduction == "mean" and not wide.is_float:
        wide = DType.I64 if wide.is_signed else DType.UI64
    landed = where(hits, unsqueeze(cast(updates, wide), axis), identity(kind, wide))
    total = apply(COMBINERS[kind], cast(x, wide), reduce(kind, landed, [axis + 1], keep=False))
    if reduction == "mean":
        count = reduce("sum", cast(hits, wide), [axis + 1], keep=False) + 1
        # The mean of integers is rounded down.
        total = (total if wide.is_float else total - apply("hip.mod", total, count)) / count
    return cast(total, x.dtype)
