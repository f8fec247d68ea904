"""One thread's part in a step, which is the same on both paths, and so are its bits."""

from collections.abc import Sequence

from rocfuse.dialects.ops.recurrences import PEEPHOLES
from rocfuse.elements.convert import convert
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.index import Index, Mask, constant, mask_of
from rocfuse.elements.recurrence import Recurrence
from rocfuse.elements.value import Value, fma, select
from rocfuse.lowering.emit.evaluator import Point
from rocfuse.lowering.emit.kernel import Kernel
from rocfuse.lowering.emit.lanes import lane_variable
from rocfuse.lowering.emit.thread import Thread
from rocfuse.lowering.families.recurrence.cell import Cell, States, Sums
from rocfuse.lowering.families.recurrence.division import VECTOR, Partition
from rocfuse.lowering.families.recurrence.results import Results
from rocfuse.types.extents.symbolic import possibly

ELEMENT = lane_variable(VECTOR)


class Worker:
    """A unit's lanes each multiply part of the state. Then the first few take one row each."""

    def __init__(
        self, kernel: Kernel, partition: Partition, results: Results, workgroup: Index
    ) -> None:
        self.thread, self.evaluator = kernel.thread, kernel.evaluator
        self.space, self.config, self.results = partition.space, partition.config, results
        self.dtype = self.space.dtype.widened
        self.team = workgroup // partition.members
        self.direction = self.team // partition.teams
        lanes = self.config.lanes
        self.unit = workgroup % partition.members * partition.units + self.thread.id // lanes
        self.lane = self.thread.id % lanes
        self.row_in_tile = self.lane % self.config.rows
        self.is_owner: Mask = mask_of(
            self.config.rows - 1 - self.lane, self.space.unit.extent - 1 - self.unit
        )
        """Whether this is the one thread that speaks for its unit in its row."""

    def point(self, tile: Index) -> Point:
        space, row = self.space, tile * self.config.rows + self.row_in_tile
        return Point({space.direction: self.direction, space.row: row, space.unit: self.unit})

    # The products.

    def sources(self, chunk: Index) -> Index:
        """The units of the states that this thread multiplies, as a vector over `ELEMENT`."""
        return (chunk * self.config.lanes + self.lane) * VECTOR + ELEMENT.index

    def weights(self, chunk: Index, gates: Sequence[int]) -> list[Value]:
        """Load a vector over the gates for each of `sources`."""
        space = self.space
        values = {space.direction: self.direction, space.unit: self.unit}
        point = Point(values | {space.source: self.sources(chunk)}, ELEMENT)
        rows = [self._input("weights", point, gate).spread(VECTOR) for gate in gates]
        if inside := point.guard([space.source]):
            # A masked load is zero, but what a prologue makes of that need not be.
            rows = [select(self.evaluator.where(inside, ELEMENT), row, 0) for row in rows]
        return [Value.join(column) for column in zip(*(row.elements() for row in rows))]

    def zeros(self, gates: Sequence[int]) -> list[Value]:
        """The first partial sums: for each row of the tile, a vector over the gates."""
        return [Value.constant(0, self.dtype, len(gates))] * self.config.rows

    @staticmethod
    def accumulate(partials: list[Value], weights: list[Value], states: list[Value]) -> list[Value]:
        for number, weight in enumerate(weights):
            elements = (state.slice(number, 1) for state in states)
            partials = [fma(weight, x, total) for x, total in zip(elements, partials)]
        return partials

    def sums(self, partials: list[Value], gates: Sequence[int]) -> Sums:
        """Sum this thread's row over the unit's lanes. Partners halve the rows as they add."""
        for bit in range(self.config.lanes.bit_length() - 1):
            distance = 1 << bit
            pairs = [(partials[0], partials[0])]
            if len(partials) > 1:
                is_odd = self.thread.holds(mask_of(self.lane // distance % 2 - 1))
                pairs = [
                    (select(is_odd, odd, even), select(is_odd, even, odd))
                    for even, odd in zip(partials[::2], partials[1::2])
                ]
            partials = [kept + self.thread.exchange(given, distance) for kept, given in pairs]
        return dict(zip(gates, partials[0].elements()))

    # The gates.

    def initial_states(self, point: Point) -> States:
        zero, inputs = Value.constant(0, self.dtype), self.results.inputs
        return {x: self._input(x, point) if x in inputs else zero for x in self.space.states}

    def prefetch(self, point: Point) -> None:
        """Start the loads of `projected`, so that they overlap what comes before it."""
        for gate in range(self.space.gate.extent):
            at = point.moved({self.space.gate: constant(gate)})
            self.evaluator.prefetch([self.results.inputs["projected"]], at)

    def projected(self, point: Point) -> list[Value]:
        return [self._input("projected", point, gate) for gate in range(self.space.gate.extent)]

    def cell(self, point: Point, projected: list[Value]) -> Cell:
        inputs, gates = self.results.inputs, range(self.space.gate.extent)
        return Cell(
            self.space,
            Hardware(self.thread.architecture, self.dtype, self.evaluator.fast),
            self.thread.holds(mask_of(self.direction - 1)),
            projected,
            [self._input("bias", point, gate) for gate in gates if "bias" in inputs],
            {name: self._input(name, point) for name in PEEPHOLES if name in inputs},
            self.results.is_before_end(self.evaluator, point, final=False),
        )

    def _input(self, name: str, point: Point, gate: int = 0) -> Value:
        point = point.moved({self.space.gate: constant(gate)})
        return convert(self.evaluator.value(self.results.inputs[name], point), self.dtype)


def at_step(thread: Thread, space: Recurrence, point: Point, step: Index) -> Point:
    """Move `point` to the time that its direction has reached at `step`."""
    steps = space.time.extent
    time = steps - 1 - step if space.is_reversed else step
    if space.direction.extent > 1 and possibly(steps > 1):
        rising, falling = map(thread.number, (step, steps - 1 - step))
        is_backward = thread.holds(mask_of(point.values[space.direction] - 1))
        time = thread.bind("time", steps, select(is_backward, falling, rising))
    return point.moved({space.time: time})
