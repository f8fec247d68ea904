"""Online softmax: rows keep their largest score so far, and rescale their sums when it grows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from rocfuse.elements.convert import convert
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.terms import SoftmaxWeight
from rocfuse.elements.value import Value, fma, select
from rocfuse.lowering.emit.thread import Thread
from rocfuse.lowering.families.attention.rows import RowLayout
from rocfuse.targets.matrix_units import DOT2
from rocfuse.types.datatypes import DType

_LOWEST = float(np.finfo(np.float32).min)
"""The largest score before any is seen. With -inf, a hidden first tile would give NaN."""
_LEAST_EXPONENT = -126
_SHIFT = 64
_F16_HEADROOM = 8
"""An f16 weight may reach 2 to this power before its row is rescaled. The other types have none,
since their values can be so large that a weight above 1 would overflow the sum."""
_F16_CEILING = 15
LIFTS = {DType.F16: 11, DType.BF16: 24}
"""Weight scales for a flushing unit. An f16 weight is then normal unless it would round to 0, and
the bf16 sums that are flushed come to less than the least normal result."""
_LARGEST_OFFSET = 2.0**10
"""Up to here, rounding an exponent's offset changes a row's weights by less than 2^-15."""
_HALF_A_BF16_STEP = 0x8000


@dataclass(frozen=True)
class Band:
    """What a wave keeps for one row of accumulators."""

    largest: Value
    """The score whose weight is 1. Later ones may exceed it by the headroom."""
    total: Value
    """The sum of this lane's weights, until `finish` makes it the whole row's."""
    sums: list[Value]

    def scaled(self, largest: float, total: float, sums: float) -> "Band":
        return Band(self.largest * largest, self.total * total, [x * sums for x in self.sums])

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
    thread: Thread
    rows: RowLayout
    factor: float
    """Turns a difference of scores into an exponent of 2. It is positive."""
    fast_exp2: bool
    dtype: DType
    """The values' type, which the weights are rounded to."""
    has_one_step: bool
    """With a single step there is never anything to rescale."""
    lift: int = 0
    """All weights are scaled by 2 to this power."""

    def start(self, accumulators: int) -> Band:
        largest = Value.constant(_LOWEST, DType.F32, self.rows.count)
        zero = Value.constant(0, DType.F32, self.rows.unit.d_slots)
        return Band(largest, largest.like(0), [zero] * accumulators)

    def finish(self, band: Band) -> Band:
        """Add up the totals across lanes, and make the statistics as wide as the sums."""
        statistics = band.largest, self._across_lanes(band.total, Value.__add__)
        largest, total = (self.rows.per_slot(x).spread(self.rows.unit.d_slots) for x in statistics)
        return Band(largest, total, band.sums)

    def resumed(self, band: Band, scale: float) -> Band:
        """Reopen a finished band for more keys, whose scores are `scale` times as large."""
        largest, total = (self.rows.columns(x)[0] for x in (band.largest, band.total))
        largest = select(total.equals(0), _LOWEST, (largest * scale).at_least(_LOWEST))
        return Band(largest, total * 0.5 ** len(self.rows.distances), band.sums)

    def join(self, a: Band, b: Band) -> Band:
        """Join two finished bands over different keys. One whose total is zero adds nothing."""
        first, second = (select(x.total.equals(0), _LOWEST, x.largest) for x in (a, b))
        largest = _larger(first, second)
        of_a, of_b = (self.exp2(self._exponent(x, largest)) for x in (first, second))
        pairs = zip((a.total, *a.sums), (b.total, *b.sums))
        total, *sums = (fma(x, of_a, y * of_b) for x, y in pairs)
        return Band(largest, total, sums)

    def normalised(self, band: Band, weight: SoftmaxWeight) -> list[Value]:
        scale = 1.0 / band.total
        if weight.zero_nan_rows:
            return [select(band.total > 0, x * scale, 0.0) for x in band.sums]
        if weight.zero_hidden_rows:
            scale = select(band.total.equals(0), 0.0, scale)
        return [x * scale for x in band.sums]

    def rescaled(self, band: Band, scores: Sequence[Value]) -> tuple[Band, Value]:
        """Rescale a band for `scores`. Also return a factor that its total still needs."""
        thread, one = self.thread, band.total.like(1)
        own = reduce(_larger, (reduce(_larger, self.rows.columns(x)) for x in scores))
        may_skip = thread.backend.has_scalar_branches
        room = min(_F16_HEADROOM, _F16_CEILING - self.lift)
        headroom = room if may_skip and self.dtype is DType.F16 else 0

        def outgrows(score: Value) -> Value:
            if headroom:
                return self._exponent(score, band.largest) > headroom
            return score > band.largest

        def rescale() -> tuple[Band, Value]:
            # Each row decides for itself, so that its bits do not depend on its neighbours.
            seen = self._across_lanes(own, _larger)
            largest = _larger(band.largest, seen)
            largest = select(outgrows(seen), seen, band.largest) if headroom else largest
            if self.has_one_step:
                return replace(band, largest=largest), one
            decay = self.exp2(self._exponent(band.largest, largest))
            sums = [x * self.rows.per_slot(decay) for x in band.sums]
            return Band(largest, band.total, sums), decay

        def rescale_all() -> list[Value]:
            fresh, decay = rescale()
            return Band.flattened([replace(fresh, total=fresh.total * decay)])

        if self.has_one_step or not may_skip:
            return rescale()
        kept = Band.flattened([band])
        grows = thread.in_any_lane(outgrows(own))
        largest, total, *sums = thread.branch(grows, kept, rescale_all, kept.copy)
        # LLVM would move what follows from it into the branch, and copy that round the loop.
        return Band(thread.backend.opaque(largest, pinned=True), total, sums), one

    def exponents(self, scores: list[Value], largest: Value) -> Callable[[int], Value]:
        """Return a function from a batch of slots, by number, to its weights' exponents."""
        thread, rows = self.thread, self.rows
        if not (thread.backend.has_scalar_branches and self.dtype.is_narrow_float):
            assert not self.lift
            batches = rows.batches(scores)
            return lambda number: self._exponent(batches[number], rows.per_slot(largest))
        # One fma both scales and subtracts, but for rows whose offset is too large to round.
        offset = largest * -self.factor
        is_huge = abs(offset) > _LARGEST_OFFSET

        def subtracted() -> list[Value]:
            return [x - select(is_huge, largest, 0.0) for x in scores]

        batches = rows.batches(
            thread.branch(thread.in_any_lane(is_huge), scores, subtracted, scores.copy)
        )
        offset = select(is_huge, 0.0, offset)
        offset = offset + self.lift if self.lift else offset
        return lambda number: fma(batches[number], self.factor, offset)

    def exp2(self, exponent: Value) -> Value:
        hardware = Hardware(self.thread.architecture, DType.F32)
        if self.fast_exp2:
            return hardware.exp2(exponent)
        is_tiny = exponent < _LEAST_EXPONENT
        power = hardware.exp2(exponent + select(is_tiny, exponent.like(_SHIFT), 0.0))
        return power * select(is_tiny, exponent.like(2.0**-_SHIFT), 1.0)

    def rounded(self, weights: Value) -> Value:
        if self.dtype is not DType.BF16 or self.thread.architecture.rounds_to_bf16:
            return convert(weights, self.dtype)
        # Ties go up, which takes a third of the work. A NaN that this loses is still in the total.
        raised = weights.bitcast(DType.I32) + _HALF_A_BF16_STEP
        return self.thread.backend.high_halves(raised).regrouped(DType.BF16)

    def totalled(self, earlier: Value | None, weights: Value, rounded: Value) -> Value:
        """Add weights to the total. Errors cancel if they are rounded first; in bf16 that costs."""
        if self.dtype is DType.F16 and self.thread.architecture.has_dot2:
            start = Value.constant(0, DType.F32) if earlier is None else earlier
            return self.thread.backend.multiply(DOT2, rounded, rounded.like(1), start)
        # In one chain, or LLVM would pack the additions, and move their operands together.
        addends = self.rows.columns(rounded if self.dtype is DType.F16 else weights)
        first = [] if earlier is None else [earlier]
        return reduce(Value.__add__, [*first, *(convert(x, DType.F32) for x in addends)])

    def _exponent(self, score: Value, largest: Value) -> Value:
        # Subtracting first keeps the exponent small, and finite masks finite.
        return (score - largest) * self.factor

    def _across_lanes(self, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
        for distance in self.rows.distances:
            x = combine(x, self.thread.exchange(x, distance))
        return x


class SoftmaxStep:
    """One band's update for a tile of scores. The weights are computed on demand."""

    def __init__(self, softmax: Softmax, band: Band, scores: list[Value]) -> None:
        self._softmax = softmax
        self._band, self._decay = softmax.rescaled(band, scores)
        self._exponents = softmax.exponents(scores, self._band.largest)
        self.count = len(scores) * softmax.rows.unit.d_slots // softmax.rows.batch
        """The number of batches."""
        self._batches: list[list[Value]] = []
        self._total: Value | None = None
        self.sums = list(self._band.sums)

    def weights(self, batch: int) -> list[Value]:
        """The left operands of a batch of slots. Those of earlier batches are computed first."""
        softmax = self._softmax
        for number in range(len(self._batches), batch + 1):
            weights = softmax.exp2(self._exponents(number))
            rounded = softmax.rounded(weights)
            self._total = softmax.totalled(self._total, weights, rounded)
            self._batches.append(softmax.rows.as_operands(softmax.thread, rounded))
            if len(self._batches) == self.count:
                # LLVM would put the additions off until the next trip, and keep their operands.
                self._total = softmax.thread.backend.opaque(self._total, pinned=True)
        return self._batches[batch]

    def band(self) -> Band:
        """The updated band. Call this once all the weights have been multiplied into `sums`."""
        assert self._total is not None
        return Band(self._band.largest, fma(self._band.total, self._decay, self._total), self.sums)


def _larger(a: Value, b: Value) -> Value:
    """A one-instruction maximum. It skips a NaN, which still reaches the result by its weight."""
    return a.apply("arith.maxnumf", b)
