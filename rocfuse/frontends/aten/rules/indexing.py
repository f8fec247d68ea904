"""Reading and writing at places that a tensor names, and sorting."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from rocfuse.dialects.ops.rules import require
from rocfuse.dialects.ops.views import inverse
from rocfuse.frontends.aten.rules.operands import Cache, Rules, filled, typed
from rocfuse.frontends.vocabulary.operations import (
    axis_of,
    checked_places,
    from_start,
    gather,
    in_range,
    narrow,
    reshape,
    take,
    transpose,
    where,
)
from rocfuse.frontends.vocabulary.ordering import sort
from rocfuse.frontends.vocabulary.scattering import scatter, scatter_elements, scatter_rows
from rocfuse.frontends.vocabulary.tensors import Operand, Tensor
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.symbolic import possibly

_REDUCTIONS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min", "mean": "mean"}

Indices = Sequence[Tensor | None]


@dataclass(frozen=True)
class _Lookup:
    """NumPy's indexing by several arrays, as indexing by one along one axis of `table`."""

    order: list[int]
    table: Tensor
    """The tensor with its axes in `order`, and those that are indexed made one."""
    axis: int
    places: Tensor
    """If made from several arrays, these count from the start and are checked axis by axis."""
    is_joint: bool


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (DType.I1, DType.UI8)


def _lookup(x: Tensor, indices: Indices, is_checked: bool = True) -> _Lookup:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(not any(map(_is_mask, given.values())), "selects by a mask, so its sizes vary")
    (first, places), *rest = given.items()
    # Unless the indexed axes are neighbours, theirs come first in the result.
    axis = first if max(given) - first == len(rest) else 0
    others = [n for n in range(x.rank) if n not in given]
    order = [*others[:axis], *given, *others[axis:]]
    placed = checked_places if is_checked else from_start
    places = placed(places, x.shape[first]) if rest else places
    for other, index in rest:
        places = places * x.shape[other] + placed(index, x.shape[other])
    shape = [x.shape[n] for n in others]
    shape.insert(axis, math.prod(x.shape[n] for n in given))
    return _Lookup(order, reshape(transpose(x, order), shape), axis, places, bool(rest))


def _index(_: TensorType, x: Tensor, indices: Indices, *, is_checked: bool = True) -> Tensor:
    lookup = _lookup(x, indices, is_checked)
    checks = is_checked and not lookup.is_joint
    return gather(lookup.table, lookup.places, lookup.axis, "signed" if checks else "clamped")


def _index_put(_: TensorType, x: Tensor, indices: Indices, new: Tensor, adds: bool) -> Tensor:
    *skipped, mask = indices
    if mask and _is_mask(mask) and not any(skipped) and new.size == 1 and not adds:
        mask = reshape(mask, mask.shape + (1,) * (x.rank - len(skipped) - mask.rank))
        return where(typed(mask, DType.I1), typed(reshape(new, ()), x.dtype), x)
    lookup = _lookup(x, indices)
    table, axis, count = lookup.table, lookup.axis, lookup.places.size
    before, after = table.shape[:axis], table.shape[axis + 1 :]
    shape = (*before, *lookup.places.shape, *after)
    new = filled(shape, reshape(new, new.shape[max(new.rank - len(shape), 0) :]), x.dtype)
    places = lookup.places if lookup.is_joint else checked_places(lookup.places, table.shape[axis])
    if isinstance(table, Cache) and not adds and not lookup.is_joint and possibly(count != 0):
        places = _unless_clamped(places, from_start(lookup.places, table.shape[axis]))
        return scatter_rows(table, places, reshape(new, (*before, count, *after)), axis)
    places = reshape(places, [count if n == axis else 1 for n in range(table.rank)])
    new = reshape(new, (*before, count, *after))
    written = scatter(table, places, new, axis, "add" if adds else "none")
    return transpose(reshape(written, [x.shape[n] for n in lookup.order]), inverse(lookup.order))


def _unless_clamped(checked: Tensor, given: Tensor) -> Tensor:
    """Places as a vector, with -1 for a bad one: clamped, it would overwrite a good row."""
    return reshape(where(checked.equals(typed(given, DType.I64)), checked, -1), [checked.size])


def _index_copy(out: TensorType, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    x, source = _at_least_a_vector(x), _at_least_a_vector(source)
    axis = axis_of(x, dim)
    places = in_range(index, 0, x.shape[axis] - 1)
    if isinstance(x, Cache) and possibly(index.size != 0):
        return scatter_rows(x, _unless_clamped(places, index), source, axis)
    places = reshape(places, [index.size if n == axis else 1 for n in range(x.rank)])
    return reshape(scatter(x, places, source, axis, "none"), out.shape)


def _at_least_a_vector(x: Tensor) -> Tensor:
    return reshape(x, x.shape or [1])


def _embedding(
    _: TensorType, table: Tensor, indices: Tensor, _padding: int, _scaled: bool, _sparse: bool
) -> Tensor:
    """The other arguments matter only to the gradient."""
    return gather(table, indices, 0, "unsigned")


def _index_select(out: TensorType, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return reshape(gather(_at_least_a_vector(x), index, dim, "unsigned"), out.shape)


def _gather(out: TensorType, x: Tensor, dim: int, index: Tensor, _sparse_grad: bool) -> Tensor:
    x = _at_least_a_vector(x)
    return reshape(take(x, _at_least_a_vector(index), axis_of(x, dim), "unsigned"), out.shape)


def _scatter(
    reduction: str, out: TensorType, x: Tensor, dim: int, index: Tensor, source: Operand
) -> Tensor:
    x, index = _at_least_a_vector(x), _at_least_a_vector(index)
    if index.size == 0:
        return reshape(x, out.shape)
    if isinstance(source, Tensor) and source.rank:
        for axis, extent in enumerate(index.shape):
            source = narrow(source, axis, 0, extent)
    axis, updates = axis_of(x, dim), filled(index.shape, source, x.dtype)
    places = in_range(index, 0, x.shape[axis] - 1)
    return reshape(scatter_elements(x, places, updates, axis, reduction), out.shape)


def _scatter_reduce(
    out: TensorType, x: Tensor, dim: int, index: Tensor, source: Tensor, kind: str, keeps: bool
) -> Tensor:
    require(keeps, "is not supported with include_self=False")
    require(kind in _REDUCTIONS, f"is not supported with reduce={kind!r}")
    return _scatter(_REDUCTIONS[kind], out, x, dim, index, source)


def _index_add(
    out: TensorType, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Operand
) -> Tensor:
    x, source = _at_least_a_vector(x), _at_least_a_vector(source)
    axis = axis_of(x, dim)
    places = in_range(index, 0, x.shape[axis] - 1)
    places = reshape(places, [index.size if n == axis else 1 for n in range(x.rank)])
    if isinstance(alpha, Tensor) or possibly(alpha != 1):
        source = source * typed(alpha, x.dtype)
    return reshape(scatter(x, places, source, axis, "add"), out.shape)


def _sort(
    out: TensorType, x: Tensor, dim: int, descending: bool, count: int | None = None
) -> list[Tensor]:
    x = _at_least_a_vector(x)
    return [reshape(y, out.shape) for y in sort(x, axis_of(x, dim), descending, count)]


RULES: Rules = {
    "embedding": _embedding,
    "index_select": _index_select,
    "gather": _gather,
    "index.Tensor": _index,
    "_unsafe_index.Tensor": partial(_index, is_checked=False),
    "index_put _unsafe_index_put": _index_put,
    "index_copy": _index_copy,
    "index_add": _index_add,
    "scatter.src scatter.value": partial(_scatter, "none"),
    "scatter_add": partial(_scatter, "add"),
    "scatter_reduce.two": _scatter_reduce,
    "sort": _sort,
    "sort.stable": lambda out, x, _stable, dim, descending: _sort(out, x, dim, descending),
    "topk": lambda out, x, k, dim, largest, _sorted: _sort(out, x, dim, largest, k),
}
