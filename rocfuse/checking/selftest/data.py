"""Seeded arrays with awkward values."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from rocfuse.checking.inputs import random_array
from rocfuse.types.datatypes import Array, DType, TensorType


def special_values(dtype: DType) -> Array:
    if dtype.is_bool:
        return np.array([False, True])
    if dtype.is_sub_byte:
        return np.arange(2**dtype.bits).astype(dtype.numpy)
    if not dtype.is_float:
        low, high = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
        # 2**24 + 2**16 + 1 and its like come out wrong if they are rounded twice.
        large = [2**n + 2 ** (n - bits) + 1 for n in (24, 30, 62) for bits in (8, 24) if n > bits]
        numbers = [low, low + 1, high - 1, high, high // 2 + 1, 0, 1, 2, 3, 7, 41, 256, -1, -2, -7]
        numbers += [dtype.bits - 1, dtype.bits, 65519, 65520, *large]
        return np.array([n for n in dict.fromkeys(numbers) if low <= n <= high], dtype.numpy)
    info = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
    sizes: list[float] = [0, float(info.smallest_subnormal), float(info.smallest_normal), 1e-9]
    sizes += [0.5, 1, 1.5, 2]
    sizes += [2.5, 3, 12, 41, 75, 100, 128, 256, 2**15, 2**31, 2**63, float(info.max), math.inf]
    sizes += [1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40]
    floats = np.array([*(sign * float(n) for n in sizes for sign in (1, -1)), math.nan])
    with np.errstate(over="ignore"):
        return floats.astype(dtype.numpy)


class Data:
    """Seeded arrays of one element type."""

    def __init__(self, dtype: DType, seed: int | Sequence[int]) -> None:
        self.dtype = dtype
        self.generator = np.random.default_rng(seed)

    def __call__(self, *shape: int) -> Array:
        return random_array(TensorType(shape, self.dtype), self.generator)

    def positive(self, *shape: int) -> Array:
        return np.asarray(np.abs(self(*shape)))

    def indices(self, extent: int, *shape: int, dtype: DTypeLike = np.int64) -> Array:
        """The indices count from either end, and a few are out of range."""
        least = 0 if np.dtype(dtype).kind == "u" else -extent - 2
        return np.asarray(self.generator.integers(least, extent + 2, shape)).astype(dtype)

    def spread(self, *shape: int) -> Array:
        """The values cover many magnitudes, or for integers the whole type."""
        if self.dtype.is_bool or self.dtype.is_sub_byte:
            return self(*shape)
        if self.dtype.is_float:
            scale = 2.0 ** self.generator.uniform(-10, 6, shape)
            return np.asarray(self.generator.normal(size=shape) * scale).astype(self.dtype.numpy)
        bits = self.generator.integers(-(2**63), 2**63, shape).astype(self.dtype.numpy)
        shifts = self.generator.integers(0, self.dtype.bits, shape).astype(bits.dtype)
        return np.asarray(bits >> shifts)

    def anything(self, *shape: int) -> Array:
        """Every finite value of an 8-bit type is equally likely."""
        every = np.arange(256, dtype=np.uint8).view(self.dtype.numpy)
        finite = every[np.isfinite(every.astype(float))]
        return np.asarray(finite[self.generator.integers(0, finite.size, shape)])

    def edges(self, size: int = 67) -> Array:
        """Return every special value, followed by others."""
        special = special_values(self.dtype)
        return np.concatenate([special, self.spread(size - special.size)])

    def spoiled(self, *shape: int) -> Array:
        """Most values are ordinary, so that a special one reaches only some rows or windows."""
        x = self(*shape)
        special = special_values(self.dtype)
        special = special[~np.isfinite(special.astype(float))] if self.dtype.is_float else special
        places = self.generator.choice(x.size, 3, replace=False)
        x.reshape(-1)[places] = self.generator.choice(special, 3, replace=special.size < 3)
        return x

    def typed(self, *shape: int) -> TensorType:
        return TensorType(shape, self.dtype)
