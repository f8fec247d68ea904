"""Where a wave's lanes hold the scores of a row, and how weights become operands from there.

A sum may take its keys in any order. So no weight moves to suit the values. The keys are read in
an order that leaves each lane neighbouring ones, and the values are read to match.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rocfuse.elements.index import mask_of
from rocfuse.elements.value import Value, select
from rocfuse.lowering.emit.thread import Thread
from rocfuse.lowering.tile.lds_tile import Fragment
from rocfuse.targets.matrix_units import LaneMap, MatrixUnit
from rocfuse.types.datatypes import DType

_LONGEST_RUN = 8
"""The number of 16-bit values in one read from LDS."""


class RowLayout:
    """A lane's *slots* count through its part of a row of accumulators."""

    def __init__(self, unit: MatrixUnit, wave_size: int) -> None:
        """`unit` leaves each lane parts of rows."""
        rows = [unit.d(0, slot)[0] for slot in range(unit.d_slots)]
        self._row_of_slot = [sorted(set(rows)).index(row) for row in rows]
        self.count = len(set(rows))
        """The rows that one lane has a part of."""
        bits = (1 << bit for bit in range(wave_size.bit_length() - 1))
        self.distances = [bit for bit in bits if unit.d(bit, 0)[0] == unit.d(0, 0)[0]]
        """The bits of the lane number that differ among the lanes that share a row."""
        self._takes_whole_rows = unit.a_slots == unit.k
        least = min(unit.d_slots, _LONGEST_RUN)
        self.batch = unit.d_slots if self._takes_whole_rows else max(unit.a_slots, least)
        """How many slots become operands together."""

        self._run = next(n for n in range(1, 9) if n == least or unit.d(0, n)[1] != n)
        """How many neighbouring result columns one lane holds."""
        is_reordered = unit.has_matrix_instruction and self.count == 1
        self._merged = max(1, min(unit.a_slots, _LONGEST_RUN) // self._run) if is_reordered else 1
        """How many of those runs get neighbouring keys."""
        self.unit = replace(unit, b=self._keyed(unit.b, 0), d=self._keyed(unit.d, 1))
        """The matrix unit as it computes scores, with keys in place of columns."""
        self.sums_unit = self.unit if self._takes_whole_rows else unit
        """On gfx11 the same order of the values' columns lets a lane store its sums as vectors."""

    def first_key(self, accumulator: int) -> int:
        """The key at which an accumulator starts."""
        key: int = self._key(accumulator * self.unit.n)
        return key

    def _key(self, column: Any) -> Any:
        run, lanes, merged = self._run, 1 << len(self.distances), self._merged
        if merged == 1:
            return column
        turn, lane = column // (run * lanes), column // run % lanes
        return ((turn // merged * lanes + lane) * merged + turn % merged) * run + column % run

    def _keyed(self, layout: LaneMap, axis: int) -> LaneMap:
        def place(lane: Any, slot: int) -> tuple[Any, Any]:
            first, second = layout(lane, slot)
            return (first, self._key(second)) if axis else (self._key(first), second)

        return place

    def _key_of_slot(self, lane: Any, slot: int) -> Any:
        accumulator, own = divmod(slot, self.unit.d_slots)
        return self.first_key(accumulator) + self.unit.d(lane, own)[1]

    def columns(self, slots: Value) -> list[Value]:
        """Vectors that each have one element of each of the lane's rows."""
        if self.count == 1:
            return slots.elements()
        rows = list(enumerate(self._row_of_slot))
        by_row = [[n for n, own in rows if own == row] for row in range(self.count)]
        return [slots.pick(column) for column in zip(*by_row)]

    def per_slot(self, per_row: Value) -> Value:
        """Spread per-row values over the slots of an accumulator, or of a batch."""
        return per_row if self.count == 1 else per_row.pick(self._row_of_slot)

    @property
    def values(self) -> Fragment:
        """The right operand that goes with an operand of weights."""
        unit = self.sums_unit
        if self._takes_whole_rows or self.count > 1:
            return Fragment(unit.b, unit.b_slots)
        return Fragment(
            lambda lane, slot: (unit.b(lane, slot)[0], self._key_of_slot(lane, slot)), unit.b_slots
        )

    def operand_keys(self, batch: int) -> list[int]:
        """List the key at which each operand of a batch starts."""
        unit, first = self.unit, batch * self.batch
        if self._takes_whole_rows:
            return [*range(batch * unit.n, (batch + 1) * unit.n, unit.k)]
        return [self._key_of_slot(0, n) for n in range(first, first + self.batch, unit.a_slots)]

    def batches(self, accumulators: Sequence[Value]) -> list[Value]:
        size, each = self.batch, self.unit.d_slots
        if size <= each:
            return [x.slice(first, size) for x in accumulators for first in range(0, each, size)]
        starts = range(0, len(accumulators), size // each)
        return [Value.join(accumulators[n : n + size // each]) for n in starts]

    def as_operands(self, thread: Thread, batch: Value) -> list[Value]:
        weights = self._whole_row(thread, batch) if self._takes_whole_rows else batch
        size = self.unit.a_slots
        return [weights.slice(first, size) for first in range(0, weights.lanes, size)]

    def _whole_row(self, thread: Thread, accumulator: Value) -> Value:
        """Give each lane all of its row, as gfx11's WMMA, `dot2` and plain FMAs need."""
        parts = {0: accumulator}
        for distance in self.distances:
            is_upper = thread.holds(mask_of(thread.lane // distance % 2 - 1))
            for lane, own in list(parts.items()):
                other = thread.exchange(own, distance)
                parts[lane] = _select_words(is_upper, other, own)
                parts[lane + distance] = _select_words(is_upper, own, other)
        elements = {
            self.unit.d(lane, slot)[1]: element
            for lane, part in parts.items()
            for slot, element in enumerate(part.elements())
        }
        return Value.join([elements[key] for key in range(self.unit.n)])


def _select_words(condition: Value, then: Value, otherwise: Value) -> Value:
    """Select whole 32-bit words, since LLVM would select 16-bit elements one at a time."""
    chosen = select(condition, *(x.regrouped(DType.I32) for x in (then, otherwise)))
    return chosen.regrouped(then.dtype)
