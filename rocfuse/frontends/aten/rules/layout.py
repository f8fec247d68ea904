"""Views, joins and padding."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from rocfuse.dialects.ops.rules import require, require_fixed
from rocfuse.dialects.ops.views import inverse
from rocfuse.frontends.aten import strides
from rocfuse.frontends.aten.rules.operands import Cache, Rule, Rules, typed
from rocfuse.frontends.vocabulary.bits import reinterpret
from rocfuse.frontends.vocabulary.operations import (
    along,
    axis_of,
    concat,
    expand,
    flip,
    gather,
    iota,
    narrow,
    pad,
    positions,
    reshape,
    sliced,
    squeeze,
    take,
    transpose,
    unsqueeze,
    update,
    where,
)
from rocfuse.frontends.vocabulary.scattering import scatter
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, integers
from rocfuse.types.datatypes import Shape, TensorType
from rocfuse.types.extents.symbolic import greatest, least, possibly, surely, typical


def _swap(_: TensorType, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return transpose(x, order)


def _slice(
    out: TensorType, x: Tensor, dim: int, start: int | None, _end: int | None, step: int
) -> Tensor:
    require_fixed([step], "a step")
    return _part(x, axis_of(x, dim), _first(start, x.shape[dim]), out.shape[dim], step)


def _part(x: Tensor, axis: int, first: int, count: int, step: int = 1) -> Tensor:
    """Slice without assuming that it fits, since PyTorch's guards know more than the ranges."""
    first, span = greatest(first, 0), greatest(count, 0) * step
    part = sliced(x, [first], [first + span], [axis], [step])
    return pad(part, axis, 0, count - part.shape[axis])


def _first(start: int | None, extent: int) -> int:
    """Where a slice starts, unless it is empty."""
    start = 0 if start is None else start
    is_from_end = least(greatest(-start, 0), 1)
    return greatest(start + extent * is_from_end, 0)


def _place(index: int, extent: int) -> int:
    if surely(index >= 0):
        return index
    return index + extent if surely(index < 0) else index % extent


def _select(_: TensorType, x: Tensor, dim: int, index: int) -> Tensor:
    return squeeze(_part(x, axis_of(x, dim), _place(index, x.shape[dim]), 1), dim)


def _split(_: TensorType, x: Tensor, sizes: int | Sequence[int], dim: int) -> list[Tensor]:
    if not isinstance(sizes, Sequence):
        whole = typical((x.shape[dim] - 1) // sizes)  # PyTorch's guards fix how many
        sizes = [*[sizes] * whole, x.shape[dim] - whole * sizes]
    starts = accumulate(sizes, initial=0)
    return [_part(x, axis_of(x, dim), start, size) for start, size in zip(starts, sizes)]


def _cat(out: TensorType, parts: Sequence[Tensor], dim: int) -> Tensor:
    return concat([typed(x, out.dtype) for x in parts if possibly(x.size != 0)], dim)


def _flip(_: TensorType, x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.rank else ():
        x = flip(x, axis_of(x, dim))
    return x


def _repeat(out: TensorType, x: Tensor, times: Sequence[int]) -> Tensor:
    x = reshape(x, (1,) * (out.rank - x.rank) + x.shape)
    return x if x.shape == out.shape else apply("hip.tile", x, integers(times))


def _pad(mode: str) -> Rule:
    def rule(out: TensorType, x: Tensor, widths: Sequence[int], fill: float = 0) -> Tensor:
        pairs = np.zeros((x.rank, 2), object)
        pairs[: len(widths) // 2] = np.reshape(widths, (-1, 2))  # from the last axis to the first
        before, after = pairs[::-1].T
        if mode == "constant":
            return apply("hip.pad", x, integers([*before, *after]), typed(fill, x.dtype))
        # PyTorch mirrors or repeats the whole input and then crops, where `hip.pad` crops first.
        x = apply("hip.pad", x, integers([greatest(n, 0) for n in (*before, *after)]), mode=mode)
        for axis, (lead, trail) in enumerate(zip(before, after)):
            if possibly(least(lead, trail) < 0):
                x = _part(x, axis, -lead, out.shape[axis])
        return x

    return rule


def _slice_scatter(
    _: TensorType, x: Tensor, part: Tensor, dim: int, start: int | None, _end: int | None, step: int
) -> Tensor:
    require_fixed([step], "a step")
    axis, part = axis_of(x, dim), typed(part, x.dtype)
    first, count = _first(start, x.shape[axis]), part.shape[axis]
    if count == 0:
        return x
    if isinstance(x, Cache) and step == 1 and possibly(count != x.shape[axis]):
        return update(x, part, reshape(integers(first), [1] * x.rank), axis)
    rest = x.shape[axis] - first - count
    if step == 1 and surely(rest >= 0):
        return concat([narrow(x, axis, 0, first), part, narrow(x, axis, first + count, rest)], axis)
    distance = positions(x, axis) - first
    if step == 1:
        return where((distance >= 0) & (distance < count), pad(part, axis, first, rest), x)
    source = distance / step
    is_written = (distance >= 0) & (source < count) & distance.equals(source * step)
    return where(is_written, take(part, expand(source, x.shape), axis), x)


def _select_scatter(out: TensorType, x: Tensor, part: Tensor, dim: int, index: int) -> Tensor:
    axis, place = axis_of(x, dim), _place(index, x.shape[dim])
    return _slice_scatter(out, x, unsqueeze(part, axis), axis, place, place + 1, 1)


def _above_diagonal(x: Tensor) -> Tensor:
    return positions(x, x.rank - 1) - positions(x, x.rank - 2)


def with_strides(x: Tensor, shape: Shape, steps: Shape) -> Tensor:
    """View a vector with any strides. If they are nested, that needs no indices."""
    if not strides.is_nested(shape, steps):
        return gather(x, _offsets(shape, steps), 0)
    order = strides.memory_order(shape, steps)
    stored = [least(n, 1) if step == 0 else n for n, step in zip(shape, steps)]
    for axis in (axis for axis in order if possibly(stored[axis] > 1)):
        # The last row may stop short of a whole step. What pads it is never read.
        last, length = x.rank - 1, stored[axis] * steps[axis]
        x = pad(narrow(x, last, 0, length), last, 0, greatest(length - x.shape[last], 0))
        x = reshape(x, (*x.shape[:last], stored[axis], steps[axis]))
    x = reshape(narrow(x, x.rank - 1, 0, 1), [stored[axis] for axis in order])
    return expand(transpose(x, inverse(order)), shape)


def _offsets(shape: Shape, steps: Shape) -> Tensor:
    places = integers(0)
    for axis, (extent, step) in enumerate(zip(shape, steps)):
        places += along(iota(extent), axis, len(shape)) * step
    return places


def _memory(x: Tensor, order: Shape, end: int) -> Tensor:
    require(end <= x.size, "may read memory that is not part of its input")
    return reshape(transpose(x, order), [x.size])


def _as_strided(out: TensorType, x: Tensor, order: Shape, steps: Shape, start: int) -> Tensor:
    memory = _memory(x, order, start + strides.span(out.shape, steps))
    return with_strides(narrow(memory, 0, start, x.size - start), out.shape, tuple(steps))


def _as_strided_scatter(
    out: TensorType, x: Tensor, part: Tensor, order: Shape, steps: Shape, start: int
) -> Tensor:
    memory, part = _memory(x, order, start + strides.span(part.shape, steps)), typed(part, x.dtype)
    if strides.is_dense(part.shape, steps):
        run = _memory(part, strides.memory_order(part.shape, steps), 0)
        memory = _slice_scatter(out, memory, run, 0, start, None, 1)
    else:
        places = reshape(_offsets(part.shape, steps) + start, [part.size])
        memory = scatter(memory, places, reshape(part, [part.size]), 0, "none")
    return transpose(reshape(memory, [x.shape[axis] for axis in order]), inverse(order))


def _matrices_last(x: Tensor, rows: int, columns: int) -> list[int]:
    pair = [axis_of(x, rows), axis_of(x, columns)]
    return [*(axis for axis in range(x.rank) if axis not in pair), *pair]


def _diagonal(out: TensorType, x: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    x = transpose(x, _matrices_last(x, rows, columns))
    *batch, height, width = x.shape
    first = greatest(offset, 0) + greatest(-offset, 0) * width
    places = iota(out.shape[-1]) * (width + 1) + first
    return gather(reshape(x, (*batch, height * width)), places, -1)


def _diagonal_scatter(
    _: TensorType, x: Tensor, part: Tensor, offset: int, rows: int, columns: int
) -> Tensor:
    order = _matrices_last(x, rows, columns)
    matrices, above = transpose(x, order), greatest(offset, 0)
    after = matrices.shape[-1] - above - part.shape[-1]
    by_column = pad(
        typed(part, x.dtype), part.rank - 1, least(above, matrices.shape[-1]), greatest(after, 0)
    )
    is_written = _above_diagonal(matrices).equals(offset)
    return transpose(where(is_written, unsqueeze(by_column, -2), matrices), inverse(order))


RULES: Rules = {
    "as_strided": _as_strided,
    "as_strided_scatter": _as_strided_scatter,
    "diagonal diagonal_copy": _diagonal,
    "diagonal_scatter": _diagonal_scatter,
    "view.dtype": lambda out, x: reinterpret(x, out.dtype),
    "reshape": lambda out, x: reshape(x, out.shape),
    "expand": lambda out, x, *_: expand(x, out.shape),
    "permute": lambda _, x, dims: transpose(x, [axis_of(x, dim) for dim in dims]),
    "t transpose.int": _swap,
    "slice.Tensor": _slice,
    "select.int": _select,
    "split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes": _split,
    "unbind.int": lambda out, x, dim: [_select(out, x, dim, n) for n in range(x.shape[dim])],
    "cat": _cat,
    "stack": lambda out, parts, dim: _cat(out, [unsqueeze(x, dim) for x in parts], dim),
    "flip": _flip,
    "repeat": _repeat,
    "constant_pad_nd": _pad("constant"),
    "reflection_pad1d reflection_pad2d reflection_pad3d": _pad("reflect"),
    "replication_pad1d replication_pad2d replication_pad3d": _pad("edge"),
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "tril": lambda _, x, diagonal: where(_above_diagonal(x) <= diagonal, x, 0),
    "triu": lambda _, x, diagonal: where(_above_diagonal(x) >= diagonal, x, 0),
}
