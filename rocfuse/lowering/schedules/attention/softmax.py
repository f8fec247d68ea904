"""Online softmax: rows keep their largest score so far, and rescale their sums when it grows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from rocfuse.datatypes import DType
from rocfuse.elements.convert import convert
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.value import Value, fma, select
from rocfuse.lowering.schedules.attention.tiling import RowLayout

_LOWEST = float(np.finfo(np.float32).min)
"""The largest score before any is seen. With -inf, a hidden first tile would give NaN."""
_LEAST_EXPONENT = -126
_SHIFT = 64


@dataclass(frozen=True)
class Band:
    """What a wave keeps for one row of accumulators."""

    largest: Value
    total: Value
    """Of this lane's weights, until `finish` makes it the row's."""
    sums: list[Value]

    @staticmethod
    def flattened(bands: Sequence["Band"]) -> list[Value]:
        return [value for band in bands for value in (band.largest, band.total, *band.sums)]

    @staticmethod
    def split(values: Sequence[Value], count: int) -> list["Band"]:
        size = len(values) // count
        groups = (values[first : first + size] for first in range(0, len(values), size))
        return [Band(largest, total, sums) for largest, total, *sums in groups]


@dataclass(frozen=True)
class Softmax:
    rows: RowLayout
    hardware: Hardware
    factor: float
    """Turns a difference of scores into an exponent of 2. It is positive."""
    fast_exp2: bool
    dtype: DType
    """The values', which the weights are rounded to."""

    def start(self, accumulators: int) -> Band:
        largest = Value.constant(_LOWEST, DType.F32, self.rows.count)
        zero = Value.constant(0, DType.F32, self.rows.unit.d_slots)
        return Band(largest, largest.like(0), [zero] * accumulators)

    def step(self, band: Band, scores: Sequence[Value]) -> tuple[Band, list[Value]]:
        """The band, ready for the weights of `scores` to be multiplied into it, and those."""
        rows = self.rows
        largest = self._across_lanes(self._in_lane(scores, _larger), _larger)
        largest = _larger(band.largest, largest)
        weights = [self._weight(x, rows.per_slot(largest)) for x in scores]
        rounded = [convert(x, self.dtype) for x in weights]
        if self.dtype is DType.F16:
            # Totalled as they were rounded, their errors cancel. In bf16 that costs a tenth more.
            weights = [convert(x, DType.F32) for x in rounded]
        decay, own = self._weight(band.largest, largest), self._in_lane(weights, Value.__add__)
        total = fma(band.total, decay, own)
        return Band(largest, total, [x * rows.per_slot(decay) for x in band.sums]), rounded

    def finish(self, band: Band) -> Band:
        """With whole totals, and the statistics as wide as the sums."""
        total = self._across_lanes(band.total, Value.__add__)
        return Band(self.rows.per_slot(band.largest), self.rows.per_slot(total), band.sums)

    def join(self, a: Band, b: Band) -> Band:
        """Two finished bands over different keys. One whose total is zero adds nothing."""
        first, second = (select(x.total.equals(0), _LOWEST, x.largest) for x in (a, b))
        largest = _larger(first, second)
        of_a, of_b = self._weight(first, largest), self._weight(second, largest)
        pairs = zip((a.total, *a.sums), (b.total, *b.sums))
        total, *sums = (fma(x, of_a, y * of_b) for x, y in pairs)
        return Band(largest, total, sums)

    def normalised(self, band: Band, zero_hidden_rows: bool) -> list[Value]:
        scale = 1.0 / band.total
        if zero_hidden_rows:
            scale = select(band.total.equals(0), 0.0, scale)
        return [x * scale for x in band.sums]

    def _weight(self, score: Value, largest: Value) -> Value:
        # Subtracting first keeps the exponent at most 0, and finite masks finite.
        exponent = (score - largest) * self.factor
        if self.fast_exp2:
            return self.hardware.exp2(exponent)
        is_tiny = exponent < _LEAST_EXPONENT
        power = self.hardware.exp2(exponent + select(is_tiny, exponent.like(_SHIFT), 0.0))
        return power * select(is_tiny, exponent.like(2.0**-_SHIFT), 1.0)

    def _in_lane(self, values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
        return reduce(combine, (reduce(combine, self.rows.columns(x)) for x in values))

    def _across_lanes(self, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
        for distance in self.rows.distances:
            x = combine(x, self.rows.thread.exchange(x, distance))
        return x


def _larger(a: Value, b: Value) -> Value:
    """One instruction, which skips a NaN. That still reaches the result through its weight."""
    return a.apply("arith.maxnumf", b)
