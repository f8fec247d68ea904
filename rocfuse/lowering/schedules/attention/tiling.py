"""What an `attn:` config means on one architecture: two products, the first feeding the second.

A wave has whole rows of both, so a row's softmax never leaves it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rocfuse.datatypes import DType
from rocfuse.dialects.perf_config import AttentionConfig
from rocfuse.elements.index import Index, mask_of
from rocfuse.elements.value import Value, select
from rocfuse.errors import Error
from rocfuse.lowering.emit.thread import Thread
from rocfuse.lowering.schedules.common import thread_count
from rocfuse.lowering.schedules.contraction.tiling import Tiling, choose_unit, require_accumulators
from rocfuse.targets.architectures import Architecture, round_up
from rocfuse.targets.matrix_units import LaneMap, MatrixUnit


@dataclass(frozen=True)
class Tilings:
    scores: Tiling
    """Queries by keys, over a whole head."""
    sums: Tiling
    """Weights by values, over one tile of keys."""


def tilings_of(
    config: AttentionConfig, depth: int, size: int, dtype: DType, architecture: Architecture
) -> Tilings:
    """`depth` is the head size of queries and keys, and `size` that of values."""
    threads = thread_count(config.waves, architecture)
    # Heads are padded to suit the unit, so it is the tile of keys that has to be deep enough.
    instruction, unit = map(_by_rows, choose_unit(replace(config, k=config.n), dtype, architecture))
    if config.columns % unit.n:
        raise Error(
            f"nPerBlockG1 must be a multiple of {unit.n} for {dtype} on {architecture.name}"
        )
    rows = config.m // unit.m
    waves = max(count for count in range(1, config.waves + 1) if rows % count == 0)
    depth = round_up(depth, math.lcm(config.k, unit.k))
    columns = min(config.columns or size, size)
    scores, sums = (
        Tiling(replace(config, n=n, k=k), threads, instruction, unit, waves, 1)
        for n, k in ((config.n, depth), (round_up(columns, unit.n), config.n))
    )
    require_accumulators((scores.accumulators + sums.accumulators) * unit.d_slots)
    return Tilings(scores, sums)


def _by_rows(unit: MatrixUnit) -> MatrixUnit:
    """AMD's units leave a lane a column of the result. Swapped, they leave it a part of a row."""
    return unit if unit.d(0, 0)[0] == unit.d(0, 1)[0] else unit.swapped()


class RowLayout:
    """How the rows of one accumulator lie in a wave."""

    def __init__(self, unit: MatrixUnit, thread: Thread) -> None:
        self.unit, self.thread = unit, thread
        rows = [unit.d(0, slot)[0] for slot in range(unit.d_slots)]
        self.row_of_slot = [sorted(set(rows)).index(row) for row in rows]
        self.count = len(set(rows))
        """The rows that one lane has a part of."""
        bits = (1 << bit for bit in range(thread.architecture.wave_size.bit_length() - 1))
        self.distances = [bit for bit in bits if unit.d(bit, 0)[0] == unit.d(0, 0)[0]]
        """The bits in which the lanes that share a row differ."""

    def columns(self, accumulator: Value) -> list[Value]:
        """Vectors that each have one element of each of the lane's rows."""
        slots = range(self.unit.d_slots)
        by_row = [[n for n in slots if self.row_of_slot[n] == row] for row in range(self.count)]
        return [accumulator.pick(column) for column in zip(*by_row)]

    def per_slot(self, per_row: Value) -> Value:
        if self.count == 1:
            return per_row.spread(self.unit.d_slots)
        return per_row.pick(self.row_of_slot)

    def as_operands(self, weights: Sequence[Value]) -> list[tuple[Value, int, LaneMap]]:
        """A row of accumulators as left operands.

        Each comes with its first key, and with the layout that the right operand needs beside it.
        """
        unit = self.unit
        if unit.a_slots == unit.k:
            rows = [self._whole_row(accumulator) for accumulator in weights]
            return [
                (row.slice(key, unit.k), number * unit.n + key, unit.b)
                for number, row in enumerate(rows)
                for key in range(0, unit.n, unit.k)
            ]
        # A sum may take its keys in any order, so the values follow where the weights are.
        every = Value.join(weights)
        return [
            (every.slice(first, unit.a_slots), first // unit.a_slots * unit.k, self._beside(first))
            for first in range(0, every.lanes, unit.a_slots)
        ]

    def _beside(self, first: int) -> LaneMap:
        unit = self.unit
        if unit.instruction == "mma.sync":
            return unit.b

        def place(lane: Index, slot: int) -> tuple[Index, Index]:
            number, own = divmod(first + slot, unit.d_slots)
            key = number * unit.n + unit.d(lane, own)[1]
            return unit.b(lane, slot)[0], key - first // unit.a_slots * unit.k

        return place

    def _whole_row(self, accumulator: Value) -> Value:
        """For units whose lanes each need all of a row: gfx11's WMMA, and plain FMAs."""
        parts = {0: accumulator}
        for distance in self.distances:
            is_upper = self.thread.holds(mask_of(self.thread.lane // distance % 2 - 1))
            for lane, own in list(parts.items()):
                other = self.thread.exchange(own, distance)
                parts[lane] = select(is_upper, other, own)
                parts[lane + distance] = select(is_upper, own, other)
        elements = {
            self.unit.d(lane, slot)[1]: element
            for lane, part in parts.items()
            for slot, element in enumerate(part.elements())
        }
        return Value.join([elements[key] for key in range(self.unit.n)])
