"""One kernel, launched for each step, keeps the states in memory. A second writes the results.

The first launch only copies the initial states. A GRU that resets first takes two for a step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rocfuse.elements.index import Index, mask_of
from rocfuse.elements.position import flatten
from rocfuse.elements.recurrence import Recurrence
from rocfuse.elements.value import Value
from rocfuse.lowering.analysis.access import ceil_div, largest_divisor
from rocfuse.lowering.emit.evaluator import Point
from rocfuse.lowering.emit.kernel import Kernel, Workspace
from rocfuse.lowering.emit.schedule import Schedule, spread_over
from rocfuse.lowering.families.recurrence.cell import CANDIDATE, RESET, UPDATE, Cell, Sums
from rocfuse.lowering.families.recurrence.division import Partition
from rocfuse.lowering.families.recurrence.results import Results
from rocfuse.lowering.families.recurrence.worker import ELEMENT, Worker, at_step
from rocfuse.runtime.shapes.resolving import MOST_REPEATS
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.symbolic import surely

_MOST_UNROLLED_CHUNKS = 8


@dataclass(frozen=True)
class _History:
    """Slots of (direction, row, unit) in scratch. Slot n has the hidden state after n steps.

    The last slot has an LSTM's cell state, or a GRU's state after its reset.
    """

    space: Recurrence

    @property
    def type(self) -> TensorType:
        return TensorType((self.last + 1, *self.space.position(1).shape), self.space.dtype.widened)

    @property
    def last(self) -> int:
        return self.space.time.extent + 1

    def slots(self, steps: Index | int) -> dict[str, Index | int]:
        """The slot that holds each state after `steps` steps."""
        return {name: steps if name == "h" else self.last for name in self.space.states}

    def offset(self, slot: Index | int, point: Point) -> Index:
        places = (point.values[var] for var in self.space.domain(1))
        return flatten([Index() + slot, *places], self.type.shape)


class PerStep(Schedule):
    def __init__(self, results: Results, partition: Partition) -> None:
        space = results.space
        launches = 1 + space.time.extent * space.products
        if partition.config.teams:
            raise Error("teams is only for the single launch")
        if surely(launches > MOST_REPEATS):
            raise Error(f"it would take {launches} launches, and the most is {MOST_REPEATS}")
        self.results, self.partition = results, partition
        self.formulas, self.threads = results.formulas, partition.threads
        self.workspace = Workspace(_History(space).type, launches=launches)
        self.traffic = _traffic(space)
        self.follow_up = _WriteResults(results, self.threads, replace(self.workspace, launches=1))

    def emit(self, kernel: Kernel) -> None:
        thread, space = kernel.thread, self.results.space
        with thread.tiles(self.partition.workgroups) as workgroup:
            launch = _Launch(kernel, self.partition, self.results, workgroup)
            with thread.when(mask_of(kernel.launch * -1)):
                launch.begin()
            with thread.when(mask_of(kernel.launch - 1)):
                number = thread.narrowed(kernel.launch - 1, self.workspace.launches - 1)
                step = number // space.products
                resets = mask_of(space.products - 2 - number % space.products)
                thread.either(resets, lambda: launch.reset(step), lambda: launch.advance(step))


def _traffic(space: Recurrence) -> tuple[int, int]:
    """The bytes that a launch reads and writes, on average."""
    directions, batch, hidden = space.position(1).shape
    gates = directions * space.gate.extent * hidden * (hidden + batch) * space.dtype.bytes
    states = len(space.states) * directions * batch * hidden * space.dtype.widened.bytes
    return gates // space.products + states, states


class _Launch:
    def __init__(
        self, kernel: Kernel, partition: Partition, results: Results, workgroup: Index
    ) -> None:
        assert kernel.partials is not None
        self.memory, self.partition, self.space = kernel.partials, partition, partition.space
        self.worker = worker = Worker(kernel, partition, results, workgroup)
        self.history = _History(self.space)
        self.tile = worker.team % partition.teams
        self.start = worker.point(self.tile)
        self.is_owner = mask_of(*worker.is_owner, *self.start.guard([self.space.row]))

    def begin(self) -> None:
        slots = self.history.slots(0)
        with self.worker.thread.when(self.is_owner):
            for name, state in self.worker.initial_states(self.start).items():
                self._store(slots[name], state)

    def reset(self, step: Index) -> None:
        point = at_step(self.worker.thread, self.space, self.start, step)
        sums = self._product(step, (RESET,))
        with self.worker.thread.when(self.is_owner):
            self._store(self.history.last, self._cell(point).reset(sums, self._load(step)))

    def advance(self, step: Index) -> None:
        point = at_step(self.worker.thread, self.space, self.start, step)
        self.worker.prefetch(point)
        if self.space.resets_first:
            sums = self._product(step, (UPDATE,))
            sums = {**sums, **self._product(self.history.last, (CANDIDATE,))}
        else:
            sums = self._product(step, range(self.space.gate.extent))
        with self.worker.thread.when(self.is_owner):
            old, new = self.history.slots(step), self.history.slots(step + 1)
            states = {name: self._load(slot) for name, slot in old.items()}
            for name, state in self._cell(point).advance(sums, states).items():
                self._store(new[name], state)

    def _product(self, slot: Index | int, gates: Sequence[int]) -> Sums:
        worker, space, rows = self.worker, self.space, self.partition.config.rows
        chunks = self.partition.chunks
        unrolled = largest_divisor(chunks, _MOST_UNROLLED_CHUNKS)

        def states(chunk: Index, row: int) -> Value:
            places = {space.row: self.tile * rows + row, space.unit: worker.sources(chunk)}
            point = self.start.moved(places)
            offset = self.history.offset(slot, point)
            return self.memory.load(offset, ELEMENT, point.guard(places))

        def body(turn: Index, partials: list[Value]) -> list[Value]:
            for chunk in (turn * unrolled + number for number in range(unrolled)):
                loaded = [states(chunk, row) for row in range(rows)]
                partials = worker.accumulate(partials, worker.weights(chunk, gates), loaded)
            return partials

        return worker.sums(worker.thread.loop(chunks // unrolled, worker.zeros(gates), body), gates)

    def _cell(self, point: Point) -> Cell:
        return self.worker.cell(point, self.worker.projected(point))

    def _load(self, slot: Index | int) -> Value:
        return self.memory.load(self.history.offset(slot, self.start))

    def _store(self, slot: Index | int, state: Value) -> None:
        self.memory.store(state, self.history.offset(slot, self.start))


class _WriteResults(Schedule):
    """Each thread writes one element of the sequence. Step 0 also writes the final states."""

    def __init__(self, results: Results, threads: int, workspace: Workspace) -> None:
        self.results, self.threads, self.workspace = results, threads, workspace
        self.formulas = results.formulas

    def emit(self, kernel: Kernel) -> None:
        thread, space, memory = kernel.thread, self.results.space, kernel.partials
        history, size = _History(space), math.prod(space.position(0).shape)
        assert memory is not None
        with (
            thread.tiles(ceil_div(size, self.threads)) as tile,
            thread.below(tile * self.threads + thread.id, size) as element,
        ):
            point = Point(spread_over(space.domain(0), element))
            step = point.values[space.time]
            state = memory.load(history.offset(step + 1, point))
            self.results.store(kernel.evaluator, {0: state}, at_step(thread, space, point, step))
            with thread.when(mask_of(step * -1)):
                slots = history.slots(space.time.extent).values()
                finals = (memory.load(history.offset(slot, point)) for slot in slots)
                self.results.store(kernel.evaluator, dict(enumerate(finals, 1)), point)
