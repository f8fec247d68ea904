"""Weights of a few bits, which stay packed until a kernel reads them."""

import math
from collections.abc import Sequence

from rocfuse.dialects.ops.packed import require_block_size
from rocfuse.dialects.ops.rules import require, require_equal, require_fixed, spell
from rocfuse.frontends.vocabulary.operations import (
    axis_of,
    cast,
    flip,
    gather,
    narrow,
    pad,
    repeat,
    reshape,
    sliced,
    unpack,
    where,
)
from rocfuse.frontends.vocabulary.tensors import Tensor, constant
from rocfuse.types.arrays import bounds
from rocfuse.types.datatypes import BYTES, DType, Shape

# fmt: off
_FP4 = (0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)
# fmt: on
_CODEBOOKS = {0: (*_FP4, *(-x for x in _FP4)), 1: _NF4}
"""What bitsandbytes' four bits stand for, by `quant_type`."""


def blocks_of(shape: Sequence[int], axis: int, size: int) -> Shape:
    """The shape of a tensor that has one element for each block."""
    return (*shape[:axis], -(-shape[axis] // size), *shape[axis + 1 :])


def require_one_for_each_block(x: Tensor, shape: Shape, what: str) -> None:
    require_equal(x.shape, shape, f"needs {what} of {spell(shape)}, but has {spell(x.shape)}")


def spread(x: Tensor, axis: int, size: int, extent: int) -> Tensor:
    """Give each of `extent` places its block's element."""
    return narrow(repeat(x, axis, size), axis, 0, extent)


def saturated(x: Tensor, dtype: DType) -> Tensor:
    """Narrow bytes to a sub-byte type. Any other type must be the one that `x` has."""
    if not dtype.is_sub_byte:
        return x
    least, most = bounds(dtype)
    return cast(x.maximum(least).minimum(most), dtype)


def unpack_rows(x: Tensor, bits: int) -> Tensor:
    require(x.dtype in BYTES and x.rank >= 1, f"needs bytes that hold its integers, not {x.type}")
    require(bits in (2, 4, 8), f"has {bits} bits, but only 2, 4 and 8 are supported")
    return x if bits == 8 else unpack(x, bits, (*x.shape[:-1], x.shape[-1] * 8 // bits))


def pack_rows(codes: Tensor, bits: int, multiple: int) -> Tensor:
    """Pad each row to a `multiple` of codes, and pack it."""
    codes, count = pad(codes, 1, 0, -codes.shape[1] % multiple), 8 // bits
    first, *others = (sliced(codes, [n], [codes.shape[1]], [1], [count]) for n in range(count))
    return sum((x * (1 << bits * n) for n, x in enumerate(others, 1)), first)


def from_first_half(x: Tensor) -> Tensor:
    """hip-ep types 4-bit integers as bytes, of which they fill the first half in pairs."""
    require(x.dtype in BYTES, f"needs bytes to hold its 4-bit integers, not {x.dtype}")
    return unpack(narrow(reshape(x, [x.size]), 0, 0, -(-x.size // 2)), 4, x.shape)


def to_first_half(x: Tensor) -> Tensor:
    """Saturate bytes to 4 bits and pack them likewise. The second half is zeros."""
    require(x.dtype in BYTES, f"needs bytes to hold its 4-bit integers, not {x.dtype}")
    least, most = bounds(DType.I4 if x.dtype.is_signed else DType.UI4)
    row = reshape(x, [1, x.size]).maximum(least).minimum(most)
    pairs = pack_rows(where(row < 0, row + 16, row) if least else row, 4, 2)
    return reshape(pad(pairs, 1, 0, x.size - pairs.size), x.shape)


def unpack_zeros(zeros: Tensor, bits: int, scales: Tensor) -> Tensor:
    """Each row of zero points starts a byte."""
    wanted = blocks_of(scales.shape, scales.rank - 1, 8 // bits)
    require_one_for_each_block(zeros, wanted, "packed zero points")
    return narrow(unpack_rows(zeros, bits), scales.rank - 1, 0, scales.shape[-1])


def gather_blocks(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | int,
    gather_axis: int,
    quantize_axis: int,
    size: int,
) -> Tensor:
    """Gather from unpacked integers, and dequantise. An index that is out of range gives zeros."""
    require_block_size(size)
    require_fixed((*data.shape, *scales.shape), "a shape of its table")
    require(scales.dtype.is_float, f"needs float scales, not {scales.dtype}")
    require(
        indices.dtype in (DType.I32, DType.I64), f"needs i32 or i64 indices, not {indices.type}"
    )
    axis, along = axis_of(data, gather_axis), axis_of(data, quantize_axis)

    def picked(x: Tensor, what: str) -> Tensor:
        require_one_for_each_block(x, blocks_of(data.shape, along, size), what)
        return cast(gather(spread(x, along, size, data.shape[along]), indices, axis), DType.F32)

    factors = picked(scales, "scales")
    offsets = picked(zeros, "zero points") if isinstance(zeros, Tensor) else zeros
    y = cast((cast(gather(data, indices, axis), DType.F32) - offsets) * factors, scales.dtype)
    places = reshape(cast(indices, DType.I64), (*indices.shape, *[1] * (data.rank - 1 - axis)))
    return where((places >= -data.shape[axis]) & (places < data.shape[axis]), y, 0)


def dequantize_bnb4(packed: Tensor, absmax: Tensor, shape: Shape, size: int, kind: int) -> Tensor:
    """Blocks run on from row to row, and the first of two codes is in the high half of a byte."""
    require_block_size(size)
    require(kind in _CODEBOOKS, f"has quant_type {kind}, which is neither 0 (FP4) nor 1 (NF4)")
    require(min(shape) >= 1, f"needs a positive N and K, not {spell(shape)}")
    require(packed.dtype is DType.UI8, f"needs its weights packed in ui8, not {packed.dtype}")
    require(absmax.dtype.is_float, f"needs a float absmax, not {absmax.dtype}")
    count = math.prod(shape)
    packed, absmax = (reshape(x, [x.size]) for x in (packed, absmax))
    require_one_for_each_block(packed, blocks_of([count], 0, 2), "packed weights")
    require_one_for_each_block(absmax, blocks_of([count], 0, size), "an absmax")
    pairs = flip(unpack(packed, 4, (packed.size, 2)), 1)
    codes = narrow(reshape(pairs, [pairs.size]), 0, 0, count)
    values = gather(constant(_CODEBOOKS[kind], DType.F32), codes, 0)
    weights = values * cast(spread(absmax, 0, size, count), DType.F32)
    return reshape(cast(weights, absmax.dtype), shape)
