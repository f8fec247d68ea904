"""Adding up the parts of a tile that several workgroups have summed.

No workgroup ever waits for another. Each leaves its part in the workspace and takes a ticket, and
whoever draws the last one carries on. It adds the parts in the order of K, whichever came first,
so the bits are the same on every run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from rocfuse.elements.index import Index, Mask, constant, lesser, mask_of
from rocfuse.elements.value import Value
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.emit.counters import Counters
from rocfuse.lowering.emit.kernel import Workspace
from rocfuse.lowering.emit.lanes import lane_variable
from rocfuse.lowering.emit.memory import Lds, Memory
from rocfuse.lowering.tile.distribution import Distribution, Segment
from rocfuse.targets.architectures import VECTOR_BYTES
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.symbolic import bounds

FAN_IN = 8
"""The parts that one node of the fix-up tree adds."""
_REGISTERS_IN_FLIGHT = 64


def tree_levels(parts: int, fan_in: int = FAN_IN) -> int:
    return ceil_div((parts - 1).bit_length(), fan_in.bit_length() - 1)


def workspace_for(distribution: Distribution, per_slot: int, dtype: DType) -> Workspace:
    counters = distribution.slots * tree_levels(distribution.most_parts)
    return Workspace(TensorType((distribution.slots * per_slot,), dtype), counters)


def _added(totals: list[Value], part: list[Value]) -> list[Value]:
    return [total + addend for total, addend in zip(totals, part)]


@dataclass(frozen=True)
class Partials:
    """Partial sums lie in the workspace as in registers, so no data moves between lanes."""

    memory: Memory
    distribution: Distribution
    vectors: int
    """The number of vectors that a thread has in one part."""
    lanes: int
    """The length of each vector."""
    join: Callable[[list[Value], list[Value]], list[Value]] = _added
    """Combines two parts. A part of zeros must change nothing."""
    fan_in: int = FAN_IN
    """It is at least `FAN_IN`, for which the workspace has counters."""
    threads: int | None = None
    """How many threads have sums, if not all."""

    @property
    def _has_sums(self) -> Mask:
        thread = self.memory.thread
        return mask_of((self.threads or thread.threads) - 1 - thread.id)

    def _cells(self, slot: Index, accumulator: Index) -> tuple[list[Index], int]:
        thread = self.memory.thread
        width = min(self.lanes, VECTOR_BYTES // self.memory.dtype.bytes)
        start = (slot * self.vectors + accumulator) * self.lanes * thread.threads
        firsts = range(0, self.lanes, width)
        return [start + n * thread.threads + thread.id * width for n in firsts], width

    def store(self, tile: Index, part: Index, sums: Sequence[Value]) -> None:
        with self.memory.thread.when(self._has_sums):
            for number, total in enumerate(sums):
                cells, width = self._cells(self.distribution.slot(tile, part), constant(number))
                for n, cell in enumerate(cells):
                    self.memory.store_vector(total.slice(n * width, width), cell)

    def total(
        self, tile: Index, first: Index, stride: int, count: Index, accumulators: Sequence[Index]
    ) -> list[Value]:
        """The sum of `count` parts, `stride` apart, a few of them in flight at a time."""
        slots, dtype = self.lanes, self.memory.dtype
        most = bounds(count.high)[1]
        together = max(1, min(most, _REGISTERS_IN_FLIGHT // (len(accumulators) * slots)))

        def load(number: Index, accumulator: Index) -> Value:
            slot = self.distribution.slot(tile, first + number * stride)
            cells, width = self._cells(slot, accumulator)
            lane, exists = lane_variable(width), mask_of(count - 1 - number, *self._has_sums)
            return Value.join([self.memory.load(c + lane.index, lane, exists) for c in cells])

        def add(turn: Index, sums: list[Value]) -> list[Value]:
            parts = [[load(turn * together + n, x) for x in accumulators] for n in range(together)]
            return reduce(self.join, parts, sums)

        zeros = [Value.constant(0, dtype, slots)] * len(accumulators)
        return self.memory.thread.loop((count + together - 1) // together, zeros, add)

    def fix_up(
        self, segment: Segment, sums: list[Value], flags: Counters, lds: Lds
    ) -> tuple[Index, list[Value]]:
        """Return 1 if this workgroup ends up with the tile's whole sum, or else 0, and the sum."""
        is_last, ticket = constant(1), lds.view(0, DType.I32, 1)
        for level in range(tree_levels(self.distribution.most_parts, self.fan_in)):
            is_last, sums = self._climb(segment, level, is_last, sums, flags, ticket)
        return is_last, sums

    def _climb(
        self,
        segment: Segment,
        level: int,
        is_last: Index,
        sums: list[Value],
        flags: Counters,
        ticket: Memory,
    ) -> tuple[Index, list[Value]]:
        thread, tile, stride = self.memory.thread, segment.tile, self.fan_in**level
        first = segment.part // (stride * self.fan_in) * stride * self.fan_in
        nodes = (self.distribution.parts(tile) - first + stride - 1) // stride
        most = min(self.fan_in, ceil_div(self.distribution.most_parts, stride))
        siblings = lesser(nodes, constant(most)).at_least(1)
        counter = self.distribution.slot(tile, first) + level * self.distribution.slots

        def meet() -> list[Value]:
            self.store(tile, segment.part // stride * stride, sums)
            won = flags.arrive(counter, siblings, ticket)
            every = [constant(number) for number in range(len(sums))]
            totals = thread.branch(
                mask_of(won - 1),
                sums,
                lambda: self.total(tile, first, stride, siblings, every),
                lambda: sums,
            )
            return [thread.number(won, DType.I32), *totals]

        state = [thread.number(is_last, DType.I32), *sums]
        won, *totals = thread.branch(mask_of(is_last - 1, siblings - 2), state, meet, lambda: state)
        return thread.bind("is_last", 2, won), totals
