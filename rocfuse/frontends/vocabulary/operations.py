"""The NumPy-like vocabulary that rules are written in. An op that changes nothing is left out."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rocfuse.dialects.constants import IOTA
from rocfuse.dialects.ops.caches import UPDATE
from rocfuse.dialects.ops.gathers import IN_RANGE, INDICES, Indices
from rocfuse.dialects.ops.packed import SUB_BYTE_CAST, UNPACK
from rocfuse.dialects.ops.precise import PRECISE
from rocfuse.dialects.ops.rules import axis_in, require, require_broadcasts_to, require_equal
from rocfuse.dialects.ops.views import concatenated
from rocfuse.frontends.conditions import in_runs
from rocfuse.frontends.vocabulary.folding import MOST_ELEMENTS
from rocfuse.frontends.vocabulary.tensors import (
    Operand,
    Tensor,
    apply,
    constant,
    fails,
    integers,
    listed,
)
from rocfuse.types import fp8
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.symbolic import greatest, possibly, surely, symbols_in


def axis_of(x: Tensor, axis: int) -> int:
    return axis_in(axis, x.rank)


def cast(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype == dtype:
        return x
    if x.dtype.is_sub_byte:
        return cast(in_bytes(x), dtype)
    if dtype.is_sub_byte:
        # ONNX's tests expect a float to wrap here, as an integer does.
        byte = cast(cast(x, DType.I32) if x.dtype.is_float else x, dtype.byte)
        return apply(SUB_BYTE_CAST, byte, result=TensorType(x.shape, dtype))
    # The result type says it all; `Builder.cast` fills in hip-ep's code for it.
    return apply("hip.cast", x, to=0, result=TensorType(x.shape, dtype))


def saturating_cast(x: Tensor, dtype: DType) -> Tensor:
    """Like `cast`, except that what is too large for an 8-bit float becomes its largest number."""
    if not dtype.is_fp8:
        return cast(x, dtype)
    x, largest = x if x.dtype is DType.F64 else cast(x, DType.F32), fp8.FORMATS[dtype].largest
    return cast(x.maximum(-largest).minimum(largest), dtype)


def in_bytes(x: Tensor) -> Tensor:
    """Widen a sub-byte type to one that ops take, and leave any other as it is."""
    if not x.dtype.is_sub_byte:
        return x
    made = x.operands[0].step if x.operands else None
    if made is not None and made.name == UNPACK and made["bits"] == x.dtype.bits:
        return x.operands[0]
    return apply(SUB_BYTE_CAST, x)


def unpack(x: Tensor, bits: int, shape: Sequence[int]) -> Tensor:
    """The integers in bytes, lowest bits first. They are signed if the bytes are."""
    return apply(UNPACK, x, bits=bits, result=TensorType(tuple(shape), x.dtype))


def widened(x: Tensor) -> Tensor:
    return cast(x, x.dtype.widened)


def precise(x: Tensor) -> Tensor:
    """`x`, marked so that narrowing to 16 bits keeps it, and the op that reads it, in f32."""
    return apply(PRECISE, x) if x.dtype is DType.F32 and x.known is None else x


def where(condition: Tensor, x: Operand, y: Operand) -> Tensor:
    """At least one of `x` and `y` must be a Tensor."""
    typed = x if isinstance(x, Tensor) else y
    assert isinstance(typed, Tensor)
    return apply("hip.where", condition, typed.like(x), typed.like(y))


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    complaint = f"cannot reshape {x.type} to {listed(shape)}"
    for extent in shape:
        require(extent >= 0, complaint)
    require_equal([x.size], [math.prod(shape)], complaint)
    if x.step is not None and x.step.definition.is_reshape:
        [x] = x.operands
    if x.shape == tuple(shape):
        return x
    return apply("tensor.reshape", x, result=TensorType(tuple(shape), x.dtype))


def unsqueeze(x: Tensor, axis: int) -> Tensor:
    axis = axis_in(axis, x.rank + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Tensor, axis: int) -> Tensor:
    axis = axis_of(x, axis)
    return reshape(x, x.shape[:axis] + x.shape[axis + 1 :])


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of a tensor of `rank` axes."""
    return reshape(x, (x.size, *[1] * (rank - 1 - axis_in(axis, rank))))


def transpose(x: Tensor, perm: Sequence[int]) -> Tensor:
    return x if list(perm) == list(range(x.rank)) else apply("hip.transpose", x, perm=tuple(perm))


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.shape == tuple(shape):
        return x
    require_broadcasts_to(x.shape, tuple(shape), "an input")
    return apply("hip.expand", x, integers(shape), result=TensorType(tuple(shape), x.dtype))


def repeat(x: Tensor, axis: int, times: int) -> Tensor:
    """Repeat each element `times` times in a row."""
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = expand(unsqueeze(x, axis + 1), (*before, extent, times, *after))
    return reshape(copies, (*before, extent * times, *after))


def sliced(
    x: Tensor, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int], steps: Sequence[int]
) -> Tensor:
    part = apply("hip.slice", x, *map(integers, (starts, ends, axes, steps)))
    if tuple(map(in_runs, part.shape)) == x.shape and min(steps, default=1) > 0:
        return x
    for axis in axes:
        # The op clamps its bounds, where a run has checked that it need not. No padding is read.
        part = pad(part, axis, 0, in_runs(part.shape[axis]) - part.shape[axis])
    return part


def narrow(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    return sliced(x, [start], [start + length], [axis], [1])


def first(x: Tensor, axis: int, count: int) -> Tensor:
    """The start of an axis, with zeros past its end. Unlike a slice's, its extent is `count`."""
    if surely(count <= x.shape[axis]):
        return narrow(x, axis, 0, count)
    return pad(x, axis, 0, count - x.shape[axis])


def flip(x: Tensor, axis: int) -> Tensor:
    extent = x.shape[axis]
    return x if surely(extent <= 1) else sliced(x, [-1], [-extent - 1], [axis], [-1])


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    head = parts[0]
    axis = axis_of(head, axis)
    # Exporters start a growing tensor from an empty one of any rank.
    parts = [x for x in parts if possibly(x.size != 0) or x.rank == head.rank]
    result = concatenated([x.type for x in parts], axis)
    parts = [x for x in parts if possibly(x.shape[axis] != 0)] or [head]
    if len(parts) == 1:
        return parts[0]
    whole, extent = apply("tensor.concat", *parts, dim=axis, result=result), result.shape[axis]
    # A part whose extent is clamped would hide that the parts fill a known length.
    is_known = surely((plain := in_runs(extent)) >= 0)
    return pad(whole, axis, 0, plain - extent) if is_known else whole


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def pad(x: Tensor, axis: int, before: int, after: int, fill: Operand = 0) -> Tensor:
    if before == after == 0:
        return x
    widths = np.zeros((2, x.rank), object)
    widths[:, axis] = before, after
    return apply("hip.pad", x, integers(widths.ravel()), x.like(fill))


def never_empty(x: Tensor, axis: int, fill: Operand = 0) -> Tensor:
    """`x`, with one more element on an axis that may have none, since a gather needs one."""
    return pad(x, axis, 0, 1, fill) if possibly(x.shape[axis] < 1) else x


def gather(x: Tensor, indices: Tensor, axis: int, allowed: Indices = "clamped") -> Tensor:
    """Known indices that are evenly spaced make a slice, which reads no table."""
    axis = axis_of(x, axis)
    result = _gathered("hip.gather", x, indices, axis, allowed)
    if result.elements is not None or (result.step and fails(result.step)):
        return result
    if (found := _progression(indices, x.shape[axis])) is None:
        return result
    first, step = found
    last = first + (indices.size - 1) * step
    if not (surely(step >= 1) and surely(first >= 0) and surely(last < x.shape[axis])):
        return result
    part = sliced(x, [first], [first + indices.size * step], [axis], [step])
    return reshape(part, result.shape) if part.size == result.size else result


def gather_or_zero(x: Tensor, places: Tensor, axis: int) -> Tensor:
    """A clamped gather. An axis that may be empty is padded, so that no symbol is restricted."""
    return gather(first(x, axis, greatest(x.shape[axis], 1)), places, axis)


def _gathered(name: str, x: Tensor, indices: Tensor, axis: int, allowed: Indices) -> Tensor:
    attributes: dict[str, Any] = {"axis": axis, INDICES: allowed}
    return apply(name, x, indices, **attributes)


def _progression(indices: Tensor, extent: int) -> tuple[int, int] | None:
    """The first place and the step."""
    if indices.known is None:
        while indices.step is not None and indices.step.definition.is_reshape:
            [indices] = indices.operands
        is_run = indices.step is not None and indices.step.name == IOTA
        return (indices.step["start"], indices.step["step"]) if indices.step and is_run else None
    if not indices.size or surely(indices.size > extent):
        return None
    places = indices.known.reshape(-1).astype(object if symbols_in(extent) else np.int64)
    places[places < 0] += extent
    step, *others = set(np.diff(places).tolist()) or [1]
    return None if others or symbols_in(step) else (places.item(0), step)


def reduce(kind: str, x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    """`kind` is the end of the op's name, such as "sum". No axes means no reduction."""
    if not axes:
        return x
    ordered = sorted({axis_of(x, axis) for axis in axes})
    result = apply(f"hip.reduce_{kind}", x, integers(ordered), keepdims=int(keep))
    if kind == "sum" and _is_open_ones(x):
        return expand(integers(math.prod(x.shape[axis] for axis in ordered)), result.shape)
    return result


def _is_open_ones(x: Tensor) -> bool:
    """Whether it is like a mask that hides nothing, whose sum is a length that shapes give."""
    if x.dtype is not DType.I64 or not x.type.symbols or not x.step or x.step.name != "hip.expand":
        return False
    return (fill := x.operands[0].known) is not None and bool((fill == 1).all())


def iota(count: int, dtype: DType = DType.I64) -> Tensor:
    """0, 1, 2 and so on. A long run is the sum of a column and a row, so that it is not stored."""
    if symbols_in(count):
        return cast(run(count, 0, 1), dtype)
    if count <= MOST_ELEMENTS:
        return constant(np.arange(count), dtype)
    require(count <= MOST_ELEMENTS**2, f"needs a range of {count} numbers, which is too long")
    side = math.isqrt(count - 1) + 1
    square = constant(np.arange(side)[:, None] * side) + constant(np.arange(side))
    return cast(narrow(reshape(square, [side * side]), 0, 0, count), dtype)


def spans(indices: Tensor) -> list[tuple[int, int]]:
    """The least and the greatest element of each run in it, if they follow from the symbols."""
    step = indices.step
    if step is None or indices.dtype.is_float:
        return []
    if indices.expressions is not None:
        return [(n, n) for n in indices.expressions.flat]
    if step.name == IOTA:
        ends = step["start"], step["start"] + (indices.size - 1) * step["step"]
        return [ends if step["step"] > 0 else ends[::-1]]
    first, last = indices.operands[0], indices.operands[-1]
    if step.definition.is_reshape or step.name in ("hip.cast", "hip.expand", "hip.tile"):
        return spans(first)
    if step.name == "hip.add":
        for shifted, by in (first, last), (last, first):
            if by.elements is not None and by.size == 1:
                return [
                    (low + n, high + n)
                    for low, high in spans(shifted)
                    for n in by.elements.ravel().tolist()
                ]
    return []


def counts_along(x: Tensor, axis: int) -> bool:
    """Whether each element is known to be its own place along `axis`."""
    extent, stride = x.shape[axis], math.prod(x.shape[axis + 1 :])
    if x.known is not None:
        places = np.arange(extent).reshape(-1, *[1] * (x.rank - 1 - axis))
        return bool((x.known == places).all())
    if x.step is None or x.step.name == IOTA:
        return x.step is not None and (x.step["start"], x.step["step"]) == (0, 1)
    if x.step.name != "hip.expand" and not x.step.definition.is_reshape:
        return False
    source = x.operands[0]
    if x.step.name == "hip.expand":
        axes = [n for n in range(source.rank) if n - source.rank == axis - x.rank]
    else:
        axes = [n for n in range(source.rank) if math.prod(source.shape[n + 1 :]) == stride]
    if extent == 1 and source.known is not None:
        return not source.known.any()
    return any(source.shape[n] == extent and counts_along(source, n) for n in axes)


def run(count: int, start: int, step: int) -> Tensor:
    """Evenly spaced integers that kernels compute."""
    return apply(IOTA, start=start, step=step, result=TensorType((count,), DType.I64))


def positions(x: Tensor, axis: int, dtype: DType = DType.I64) -> Tensor:
    """Each element's place along `axis`, shaped to broadcast against `x`."""
    return along(iota(x.shape[axis], dtype), axis, x.rank)


def from_start(indices: Tensor, extent: int) -> Tensor:
    """Indices as i64, with the negative ones counted from the end."""
    indices = cast(indices, DType.I64)
    return where(indices < 0, indices + extent, indices)


def in_range(x: Tensor, least: int, most: int, what: str = "index") -> Tensor:
    """Integers as i64. One that is not from `least` to `most` is an error, which names `what`."""
    checked = apply(IN_RANGE, x, least=least, most=most, what=what)
    ends = np.array(spans(x), object) if x.elements is None else x.elements
    demand = checked.step and checked.step.demand
    return cast(x, DType.I64) if demand and ends.size and demand.is_met(ends) else checked


def checked_places(indices: Tensor, extent: int) -> Tensor:
    """Indices from either end of an axis, as places from its start."""
    return from_start(in_range(indices, -extent, extent - 1), extent)


def update(cache: Tensor, rows: Tensor, places: Tensor, axis: int, **options: Any) -> Tensor:
    """The cache with rows written into it. If it is state, that is done in place."""
    return apply(UPDATE, cache, rows, places, axis=axis, **options)


def take(x: Tensor, indices: Tensor, axis: int, allowed: Indices = "clamped") -> Tensor:
    """NumPy's `take_along_axis`."""
    return _gathered("hip.gather_elements", x, indices, axis, allowed)
