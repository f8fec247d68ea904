"""Conversion between element types, rounding once."""

import ml_dtypes
import numpy as np

from rocfuse.types.datatypes import Array, DType


def is_float(array: Array) -> bool:
    return DType.of(array.dtype).is_float


def widened(array: Array) -> Array:
    """Widen floats to f64. Rounding an f64 `+ - * /` or `sqrt` again gives the IEEE result."""
    return array.astype(np.float64, copy=False) if is_float(array) else array


def converted(array: Array, dtype: DType) -> Array:
    """Round to the nearest float, saturate from a float to an integer, and wrap integers."""
    array = np.asarray(array)
    if array.dtype == dtype.numpy:
        return array
    if dtype.is_bool:
        return np.asarray(widened(array) != 0)
    if not dtype.is_float:
        return _saturated(widened(array), dtype) if is_float(array) else array.astype(dtype.numpy)
    if dtype != DType.F64 and array.dtype.kind in "iu" and array.itemsize == 8:
        array = _odd_in_f64(array)
    array = array.astype(np.float64, copy=False)
    goes_through_f32 = dtype == DType.BF16 or dtype.is_fp8
    return (_odd_in_f32(array) if goes_through_f32 else array).astype(dtype.numpy)


def ulp(value: Array, dtype: DType) -> Array:
    """The spacing of `dtype` at each finite value."""
    info = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
    size = np.clip(np.nan_to_num(np.abs(value)), float(info.smallest_normal), float(info.max))
    return np.asarray(np.ldexp(float(info.eps), np.frexp(size)[1] - 1))


def _saturated(x: Array, dtype: DType) -> Array:
    limits = np.iinfo(dtype.numpy)
    too_large = x >= float(limits.max + 1)
    in_range = np.where(np.isnan(x) | too_large, 0, np.maximum(x, float(limits.min)))
    return np.where(too_large, np.array(limits.max, dtype.numpy), in_range.astype(dtype.numpy))


# A conversion in two steps rounds as one would if the first step rounds to an odd last bit.


def _odd_in_f64(x: Array) -> Array:
    lost = x & 0x7FF
    odd = (x - lost) | ((lost != 0).astype(x.dtype) << 11)
    return np.where(np.abs(x.astype(np.float64)) < 2.0**53, x, odd)


def _odd_in_f32(x: Array) -> Array:
    nearest = x.astype(np.float32)
    toward_zero = nearest.view(np.int32) - (np.abs(nearest) > np.abs(x))
    odd = np.asarray(toward_zero | (nearest != x), np.int32).view(np.float32)
    return np.where(np.isnan(x), nearest, odd)
