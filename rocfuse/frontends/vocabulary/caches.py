"""Caches of keys and values, [batch, heads, length, size], where each item has its own length."""

from collections.abc import Mapping

import numpy as np

from rocfuse.dialects.ops.rules import require, require_equal
from rocfuse.frontends.vocabulary.operations import concat, narrow, pad, update
from rocfuse.frontends.vocabulary.tensors import Tensor
from rocfuse.types.arrays import compact
from rocfuse.types.extents.symbolic import least


def past_of(inputs: Mapping[str, Tensor]) -> list[Tensor]:
    """The past keys and values, or nothing."""
    past = [inputs[name] for name in ("past_k", "past_v") if name in inputs]
    require(len(past) != 1, "needs both a past key and a past value, or neither")
    require(all(x.rank == 4 for x in past), "needs a past of [batch, heads, length, size]")
    return past


def appended(past: Tensor, new: Tensor, cached: Tensor, length: int) -> Tensor:
    """Give each item `cached` rows of `past`, then `new`, then zeros up to `length`.

    Unused rows of a cache may hold anything, and a NaN would come through a weight of 0. An item
    whose `cached` is negative keeps its past as it is.
    """
    batch, heads, _, size = new.shape
    complaint = f"cannot append {new.type} to a past of {past.type}"
    require(past.dtype == new.dtype, complaint)
    require_equal((batch, heads, size), (*past.shape[:2], past.shape[3]), complaint)
    known = past.shape[2] if are_all(cached, past.shape[2]) else uniform(cached)
    if known is not None:
        return resized(concat([resized(past, 2, known), new], 2), 2, length)
    return update(resized(past, 2, length), new, cached, 2, clears=True)


def uniform(counts: Tensor) -> int | None:
    """The one number that fills `counts`, if that is known."""
    numbers = np.unique(() if counts.known is None else compact(counts.known))
    return int(numbers[0]) if len(numbers) == 1 else None


def are_all(counts: Tensor, extent: int) -> bool:
    """Whether each of `counts` is known to be `extent`, which may be dynamic."""
    elements = () if counts.elements is None else compact(counts.elements).reshape(-1).tolist()
    return bool(elements) and all(n == extent for n in elements)


def resized(x: Tensor, axis: int, extent: int) -> Tensor:
    """`x` cut short, or padded with zeros."""
    kept = narrow(x, axis, 0, least(extent, x.shape[axis]))
    return pad(kept, axis, 0, extent - kept.shape[axis])
