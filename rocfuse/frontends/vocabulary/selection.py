"""Selections whose size depends on the data. A scan counts them, and a search finds each."""

from collections.abc import Callable
from typing import NamedTuple

from rocfuse.dialects.ops.ordered import SUPPRESS
from rocfuse.dialects.ops.rules import require_fixed
from rocfuse.frontends.vocabulary.operations import (
    cast,
    concat,
    expand,
    gather,
    iota,
    narrow,
    never_empty,
    pad,
    reshape,
    take,
    unsqueeze,
    where,
)
from rocfuse.frontends.vocabulary.ordering import search, sort
from rocfuse.frontends.vocabulary.reductions import scan
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, integers
from rocfuse.types.datatypes import DType, Shape
from rocfuse.types.extents.symbolic import surely

ReadCount = Callable[[Tensor], int]
"""Turns a tensor that holds a count into an extent."""


class Selected(NamedTuple):
    places: Tensor
    totals: Tensor
    """For each element of the mask, how many have been selected up to and including it."""
    mask: Tensor


def select(mask: Tensor, read_count: ReadCount) -> Selected:
    """Where a mask holds, in row-major order."""
    counter = DType.I32 if surely(mask.size < 2**31) else DType.I64
    totals = scan("sum", never_empty(cast(reshape(mask, [mask.size]), counter), 0), 0)
    count = read_count(narrow(totals, 0, totals.size - 1, 1))
    return Selected(search(totals, iota(count, counter), 0, inclusive=True), totals, mask)


def fill_selected(x: Tensor, selected: Selected, updates: Tensor) -> Tensor:
    """`x`, with the rows of `updates` in the place of its selected rows, in order."""
    count = x.shape[0]
    own = picked(updates, narrow(selected.totals, 0, 0, count) - 1)
    return where(reshape(selected.mask, (count, 1)), own, x)


def picked(x: Tensor, places: Tensor, axis: int = 0) -> Tensor:
    """A gather at places that are valid, and of which an empty axis therefore has none."""
    return gather(never_empty(x, axis), places, axis)


def coordinates(places: Tensor, shape: Shape) -> list[Tensor]:
    """Row-major places in a tensor of `shape`, axis by axis."""
    found: list[Tensor] = []
    for extent in reversed(shape[1:]):
        found.insert(0, apply("hip.mod", places, places.like(extent)))
        places = places / extent
    return [places, *found]


class Distinct(NamedTuple):
    firsts: Tensor
    """Where each distinct row first occurs."""
    inverse: Tensor
    """For each row, which of the distinct ones it is."""
    counts: Tensor


def distinct_rows(rows: Tensor, is_sorted: bool, read_count: ReadCount) -> Distinct:
    """They come in lexicographic order if `is_sorted`, and otherwise as they occur."""
    keys, order = sort(reshape(_as_one_column(rows), rows.shape[:1]), 0)
    own, (_, sorted_at) = iota(keys.size), sort(order, 0)
    starts, ends = search(keys, keys, 0), search(keys, keys, 0, inclusive=True)
    if is_sorted:
        heads, totals, _ = select(starts.equals(own), read_count)
        firsts, number = picked(order, heads), picked(totals, sorted_at)
    else:
        first_alike = picked(order, picked(starts, sorted_at))
        firsts, totals, _ = select(first_alike.equals(own), read_count)
        heads, number = picked(sorted_at, firsts), picked(totals, first_alike)
    return Distinct(firsts, cast(number, DType.I64) - 1, picked(ends - starts, heads))


def _as_one_column(rows: Tensor) -> Tensor:
    """Keys that are ordered as the rows are. Each round joins the ranks of two columns."""
    require_fixed(rows.shape[1:], "a size of the slices")
    count, width = rows.shape
    if width == 0:
        return expand(integers(0), (count, 1))
    while width > 1:
        keys, order = sort(rows, 0)
        ranks = take(search(keys, keys, 0), sort(order, 0)[1], 0)
        pairs = reshape(pad(ranks, 1, 0, width % 2), (count, width := -(-width // 2), 2))
        rows = reshape(narrow(pairs, 2, 0, 1) * count + narrow(pairs, 2, 1, 1), (count, width))
    return rows


def suppress_non_maxima(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor,
    overlap: Tensor,
    least_score: Tensor | None,
    read_count: ReadCount,
) -> Tensor:
    """The batch, class and number of each box that is kept, the best of each class first.

    `scores` is batch x classes x boxes. `boxes` is batch x boxes x 4, with the low edges first.
    """
    scores, order = sort(scores, 2, descending=True)
    shape = (*scores.shape, 4)
    boxes = take(expand(unsqueeze(boxes, 1), shape), expand(unsqueeze(order, 3), shape), 2)
    is_eligible = order >= 0 if least_score is None else scores > least_score
    places = select(apply(SUPPRESS, is_eligible, boxes, most, overlap), read_count).places
    batches, classes, _ = coordinates(places, scores.shape)
    numbers = picked(reshape(order, [order.size]), places)
    return concat([unsqueeze(x, 1) for x in (batches, classes, numbers)], 1)
