"""The grid barrier of a step, at which a team's workgroups also hand each other their states.

A counter would take three trips to L2 in a row: to release the states, to signal, and to read them
after acquiring. Here each state travels with the number of its exchange in one atomic 64-bit word,
and readers poll until the number is right. No other memory is ordered, so there is no fence.

Exchanges use two sets of words in turn. A workgroup sends for exchange n + 2 only when it has
heard from all in n + 1, and they sent that after reading the whole of n: no word is lost.
"""

from rocfuse.elements.convert import convert
from rocfuse.elements.index import ZERO, Index, mask_of
from rocfuse.elements.value import Value
from rocfuse.lowering.emit.kernel import Kernel
from rocfuse.lowering.emit.schedule import Share, shares
from rocfuse.lowering.families.recurrence.division import WORDS_AT_ONCE, Partition
from rocfuse.lowering.families.recurrence.worker import ELEMENT, Worker
from rocfuse.types.datatypes import DType


def flags_needed(partition: Partition) -> int:
    """Count each team's words, which take two counters each, and one more counter per team."""
    teams = partition.workgroups // partition.members
    return 0 if partition.members == 1 else 2 * _words(partition) + teams


def _words(partition: Partition) -> int:
    teams = partition.workgroups // partition.members
    return teams * 2 * partition.config.rows * partition.space.unit.extent


class Exchange:
    """A team of one needs only LDS."""

    def __init__(self, kernel: Kernel, partition: Partition, worker: Worker) -> None:
        self._thread, self._flags = kernel.thread, kernel.flags
        self._partition, self._worker = partition, worker
        self._rows, self._hidden = partition.config.rows, partition.space.unit.extent
        size = 2 * self._rows * partition.padded_units
        lds = kernel.allocate_lds(partition.lds_bytes)
        self._states = lds.view(0, DType.F32, size)
        self._ticket = lds.view(size * DType.F32.bytes, DType.I32, 1)
        self._clear_padding()

    def send(self, number: Index, state: Value) -> None:
        worker = self._worker
        with self._thread.when(worker.is_owner):
            if self._flags is None:
                self._states.store(state, self._cell(number, worker.row_in_tile, worker.unit))
            else:
                bits = convert(state.bitcast(DType.UI32), DType.UI64)
                word = convert(self._stamp(number), DType.UI64) << 32 | bits
                place = worker.row_in_tile * self._hidden + worker.unit
                self._flags.store_word(self._word(number, place), word)

    def receive(self, number: Index) -> None:
        """Returns when every state of the exchange is in this workgroup's LDS."""
        mine = shares(self._thread, self._rows * self._hidden) if self._flags else []
        for first in range(0, len(mine), WORDS_AT_ONCE):
            with self._thread.when(mine[first].mine):
                self._await(number, mine[first : first + WORDS_AT_ONCE])
        self._thread.barrier(orders_global_memory=True)

    def states(self, number: Index, chunk: Index) -> list[Value]:
        """For each row, return the states that this thread multiplies."""
        sources = self._worker.sources(chunk)
        cells = (self._cell(number, ZERO + row, sources) for row in range(self._rows))
        return [self._states.load(cell, ELEMENT) for cell in cells]

    def finish(self) -> None:
        """Flags must be left zero, which falls to the team's last workgroup."""
        if self._flags is None:
            return
        counter = self._worker.team + 2 * _words(self._partition)
        is_last = self._flags.arrive(counter, ZERO + self._partition.members, self._ticket)
        with self._thread.when(mask_of(is_last - 1)):
            for share in shares(self._thread, 2 * self._rows * self._hidden):
                with self._thread.when(share.mine):
                    zero = Value.constant(0, DType.UI64)
                    self._flags.store_word(self._word(ZERO, share.number), zero)

    def _await(self, number: Index, awaited: list[Share]) -> None:
        flags, stamp = self._flags, self._stamp(number)
        assert flags is not None

        def poll(_: list[Value]) -> tuple[Value, list[Value]]:
            words = [flags.load_word(self._word(number, share.number)) for share in awaited]
            is_early, *others = (convert(w >> 32, DType.UI32).differs(stamp) for w in words)
            for other in others:
                is_early |= other
            return is_early, [convert(word, DType.UI32) for word in words]

        for share, bits in zip(awaited, self._thread.repeat_while(poll)):
            cell = self._cell(number, share.number // self._hidden, share.number % self._hidden)
            self._states.store(bits.bitcast(DType.F32), cell, mask=share.mine)

    def _clear_padding(self) -> None:
        padded = self._partition.padded_units
        width = padded - self._hidden
        for share in shares(self._thread, 2 * self._rows * width) if width else ():
            cell = share.number // width * padded + self._hidden + share.number % width
            self._states.store(Value.constant(0, DType.F32), cell, mask=share.mine)

    def _stamp(self, number: Index) -> Value:
        """A stamp differs from that of two exchanges ago, and from the initial zero."""
        return self._thread.number(number + 1, DType.I32).bitcast(DType.UI32)

    def _word(self, number: Index, place: Index) -> Index:
        return (self._worker.team * 2 + number % 2) * self._rows * self._hidden + place

    def _cell(self, number: Index, row: Index, unit: Index) -> Index:
        return (number % 2 * self._rows + row) * self._partition.padded_units + unit
