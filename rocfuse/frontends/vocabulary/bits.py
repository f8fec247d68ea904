"""Reading the bits of one type as another."""

import numpy as np

from rocfuse.dialects.definition import Unsupported
from rocfuse.dialects.ops.pointwise import SAME_BITS
from rocfuse.frontends.vocabulary.operations import cast, narrow, reshape, unsqueeze, widened
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant
from rocfuse.types.datatypes import DType

_INTEGERS = {1: DType.I8, 2: DType.I16, 4: DType.I32, 8: DType.I64}


def reinterpret(x: Tensor, dtype: DType) -> Tensor:
    """If the types differ in size, the last axis grows or shrinks. Low bytes come first."""
    old, new = x.dtype.bytes, dtype.bytes
    if x.dtype == dtype:
        return x
    if x.known is not None and not dtype.is_bool and old == new:
        return constant(x.known.view(dtype.numpy))
    if x.dtype.is_fp8 or dtype.is_fp8:
        raise Unsupported(f"views {x.dtype} as {dtype}")
    if old == new:
        return _from_bits(_bits(x), dtype)
    wide, shape = _INTEGERS[max(old, new)], (*x.shape[:-1], x.shape[-1] * old // new)
    bits = cast(_bits(x), wide)
    if old > new:
        shifts = constant(np.arange(0, old, new) * 8, wide)
        parts = apply("rocfuse.shift_right", unsqueeze(bits, -1), shifts)
        return _from_bits(reshape(cast(parts, _INTEGERS[new]), shape), dtype)
    bits = reshape(apply("rocfuse.bit_and", bits, bits.like(256**old - 1)), (*shape, new // old))
    whole = narrow(bits, x.rank, 0, 1)
    for n in range(1, new // old):
        part = apply("rocfuse.shift_left", narrow(bits, x.rank, n, 1), bits.like(n * old * 8))
        whole = apply("rocfuse.bit_or", whole, part)
    return _from_bits(reshape(whole, shape), dtype)


def _bits(x: Tensor) -> Tensor:
    if x.dtype is DType.BF16:  # it is the high half of an f32
        return apply("rocfuse.shift_right", _bits(widened(x)), constant(16, DType.I32))
    return apply("rocfuse.bit_cast", x) if x.dtype.is_float else x


def _from_bits(bits: Tensor, dtype: DType) -> Tensor:
    if dtype.is_float:
        [whole] = (source for source, result in SAME_BITS.items() if result is dtype)
        return apply("rocfuse.bit_cast", cast(bits, whole))
    return cast(bits, dtype)
