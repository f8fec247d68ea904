"""The threads that share a row, and how they exchange values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rocfuse.dialects.perf_config import OrderedConfig
from rocfuse.elements.index import Index
from rocfuse.elements.value import Value
from rocfuse.lowering.emit.kernel import Kernel
from rocfuse.lowering.emit.schedule import thread_count
from rocfuse.lowering.emit.thread import Thread
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture
from rocfuse.types.datatypes import DType


@dataclass(frozen=True)
class Teams:
    """A workgroup as `count` teams of `lanes` threads."""

    count: int
    lanes: int
    is_interleaved: bool = False
    """Whether neighbouring threads are in neighbouring teams, for rows that run across memory."""

    @staticmethod
    def of(config: OrderedConfig, target: Architecture, is_interleaved: bool = False) -> "Teams":
        threads = thread_count(config.waves, target)
        if any(n.bit_count() != 1 for n in (config.lanes, config.vector, threads)):
            raise Error("lanes, vector and numWaves must be powers of two")
        if config.lanes > threads:
            raise Error(f"{config.lanes} lanes do not fit in {threads} threads")
        return Teams(threads // config.lanes, config.lanes, is_interleaved)

    @property
    def threads(self) -> int:
        return self.count * self.lanes

    def team(self, thread: Thread) -> Index:
        return thread.id % self.count if self.is_interleaved else thread.id // self.lanes

    def member(self, thread: Thread) -> Index:
        return thread.id // self.count if self.is_interleaved else thread.id % self.lanes

    @property
    def distances(self) -> list[int]:
        """For each bit of a member's number, how far apart the threads are that differ in it."""
        spacing = self.count if self.is_interleaved else 1
        return [spacing << bit for bit in range(self.lanes.bit_length() - 1)]


class Butterfly:
    """Rounds in which each thread swaps `width` values with a partner, ever farther away.

    Partners in other waves are reached through LDS, so the order of the rounds, and with it the
    bits of a sum, are the same for any size of wave.
    """

    def __init__(self, kernel: Kernel, teams: Teams, dtype: DType, width: int = 1) -> None:
        self.thread, self.teams, self.width = kernel.thread, teams, width
        self.far = [n for n in teams.distances if n >= self.thread.architecture.wave_size]
        if cells := len(self.far) * width * teams.threads:
            self.cells = kernel.allocate_lds(cells * dtype.bytes).view(0, dtype, cells)

    def run(
        self, values: list[Value], merge: Callable[[int, list[Value], list[Value]], list[Value]]
    ) -> list[Value]:
        """`values = merge(bit, values, the partner's)` for each bit of a member's number."""
        for bit, distance in enumerate(self.teams.distances):
            values = merge(bit, values, self._swap(values, distance))
        return values

    def _swap(self, values: Sequence[Value], distance: int) -> list[Value]:
        thread, threads = self.thread, self.teams.threads
        if distance not in self.far:
            return [thread.exchange(value, distance) for value in values]
        starts = [(self.far.index(distance) * self.width + n) * threads for n in range(self.width)]
        for value, start in zip(values, starts):
            self.cells.store(value, thread.id + start)
        thread.barrier()
        partner = thread.id + distance - thread.id // distance % 2 * 2 * distance
        theirs = [self.cells.load(thread.narrowed(partner, threads) + start) for start in starts]
        if len(self.far) == 1:  # no other round's barrier keeps the next run from these cells
            thread.barrier()
        return theirs
