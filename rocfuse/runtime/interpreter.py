"""Running a host program. A GPU and the simulator differ only in the machine that they supply."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from rocfuse.runtime.faults import DataError
from rocfuse.runtime.format.template import Port
from rocfuse.runtime.format.validation import bytes_of
from rocfuse.runtime.shapes.bodies import BodyPlan, ControlPlan
from rocfuse.runtime.shapes.planner import Planner, spelled
from rocfuse.runtime.shapes.resolving import LaunchList
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Shape, TensorType

Place = TypeVar("Place")
"""How a machine refers to a buffer: by an address, or by an array."""
Room = str | tuple[str, int]
"""The name of a buffer, or that and the number of one of the spare rooms that loops use."""

_STATE_ROOMS, _STACK_ROOMS = (0, 1), (2, 3)
_FIRST_STACK_BYTES = 1 << 16


class Machine(Protocol[Place]):
    def allocate(self, room: Room, tensor: TensorType, /) -> Place:
        """Memory for an output or a carried buffer. It lasts until that room is asked for again."""

    def weight(self, name: str) -> Place: ...

    def copy(self, target: Place, offset: int, source: Place, size: int) -> None:
        """Queue a copy of the first `size` bytes of `source`."""

    def launch(
        self, plan: LaunchList, places: Mapping[str, Place], values: Mapping[str, int], /
    ) -> None:
        """Queue one stage. The machine supplies the weights, the workspace and the flags."""

    def read(self, places: Sequence[Place]) -> list[int]:
        """Wait for all that is queued, and return the one integer in each buffer."""


def interpret(
    planner: Planner,
    machine: Machine[Place],
    places: dict[str, Place],
    values: Mapping[str, int],
    shapes: Mapping[str, Shape],
) -> dict[str, TensorType]:
    """Run every stage, and return the outputs' types in the model's order.

    `values` are those that the inputs' shapes give. `places` has the inputs, and gains the other
    buffers. If the caller supplies an output, `shapes` has its shape, and `places` may have it.
    """
    run = _Run(planner, machine, places, shapes)
    run.stages(range(len(planner.readings)), dict(values))
    return {name: run.types[name] for name in planner.outputs}


class _Run(Generic[Place]):
    """Every buffer has a name of its own, so all functions share `places`. Each has its values."""

    def __init__(
        self,
        planner: Planner,
        machine: Machine[Place],
        places: dict[str, Place],
        shapes: Mapping[str, Shape],
    ) -> None:
        self._planner, self._machine, self._places, self._shapes = planner, machine, places, shapes
        self._supplied = dict(places)
        self._rooms: dict[str, Room] = {}
        """Where the results of bodies are to be written."""
        self.types: dict[str, TensorType] = {}

    def stages(self, numbers: range, values: dict[str, int]) -> None:
        planner, places, following = self._planner, self._places, numbers.start
        while (number := following) < numbers.stop:
            plan = planner.stage(number, values)
            for name, tensor in plan.fresh.items():
                self._give_type(name, tensor, values)
                self._allocate(name, tensor)
            self._machine.launch(plan, places, values)
            if readings := planner.readings[number]:
                found = self._machine.read([places[reading.buffer] for reading in readings])
                for reading, integer in zip(readings, found):
                    reading.bind(integer, values)
            following += 1
            for control in planner.controls[number]:
                self._control(control, values)
                following = control.bodies[-1].stages.stop

    def _give_type(self, name: str, tensor: TensorType, values: Mapping[str, int]) -> None:
        if self._shapes.get(name, tensor.shape) != tensor.shape:
            expected = f"expected {tensor.shape} for {spelled(values)}"
            raise Error(f"output {name!r} has shape {self._shapes[name]}, {expected}")
        self.types[name] = tensor

    def _allocate(self, name: str, tensor: TensorType) -> Place:
        room = self._rooms.get(name, name)
        if isinstance(room, str) and math.prod(self._shapes.get(room, tensor.shape)) != tensor.size:
            expected = f"expected {tensor.size} elements"
            raise Error(f"output {room!r} has shape {self._shapes[room]}, {expected}")
        if isinstance(room, str) and room in self._supplied:
            self._places[name] = self._supplied[room]
        else:
            self._places[name] = self._machine.allocate(room, tensor)
        return self._places[name]

    def _control(self, control: ControlPlan, values: dict[str, int]) -> None:
        [count] = self._planner.evaluate([control.form.count], values)
        run = self._branch if control.form.kind == "if" else self._loop
        results = run(control, count, values)
        control.exit.bind([n for x in results for n in x.type.shape], values)
        for port, result in zip(control.form.results, results):
            self._places[port.buffer] = result.place
            self._type_of(port, values)
            self._give_type(port.buffer, self._planner.type_of(port.buffer, values), values)

    def _branch(
        self, control: ControlPlan, condition: int, values: Mapping[str, int]
    ) -> list["_Tensor[Place]"]:
        """The branch writes straight into the results."""
        body = control.bodies[not condition]
        for inner, outer in zip(body.form.results, control.form.results):
            self._rooms[inner.buffer] = self._rooms.get(outer.buffer, outer.buffer)
        return self._call(body, [self._tensor(x, values) for x in body.form.operands], values)

    def _loop(
        self, control: ControlPlan, trips: int, values: Mapping[str, int]
    ) -> list["_Tensor[Place]"]:
        """Carried values take turns in two rooms each, so that the trips replay two graphs."""
        form, [body], count = control.form, control.bodies, control.form.carried
        operands = [self._tensor(x, values) for x in body.form.operands]
        stacks = [_Stack(self._machine, x.buffer, trips, form.where) for x in form.results[count:]]
        for trip in range(trips):
            for port in body.form.results[:count]:
                self._rooms[port.buffer] = port.buffer, _STATE_ROOMS[trip % 2]
            results = self._call(body, operands, values)
            operands[:count] = results[:count]
            for stack, row in zip(stacks, results[count:]):
                stack.append(row)
            if form.conditional and not self._machine.read([results[-1].place])[0]:
                break
        if trips <= 0:
            least = {name: symbol.least for name, symbol in self._planner.symbols.items()}
            stacked = [
                self._tensor_of_no_rows(x, {**least, **values}) for x in form.results[count:]
            ]
        else:
            stacked = [stack.tensor for stack in stacks]
        return list(map(self._copied, form.results, [*operands[:count], *stacked]))

    def _call(
        self, body: BodyPlan, operands: Sequence["_Tensor[Place]"], outer: Mapping[str, int]
    ) -> list["_Tensor[Place]"]:
        values = dict(outer)
        passed = self._planner.evaluate((x for x, _ in body.form.extents), outer)
        body.entry.bind([*passed, *(n for x in operands for n in x.type.shape)], values)
        for port, operand in zip(body.form.arguments, operands):
            self._places[port.buffer] = operand.place
            self._type_of(port, values)
        self.stages(body.stages, values)
        return [self._tensor(port, values) for port in body.form.results]

    def _tensor(self, port: Port, values: Mapping[str, int]) -> "_Tensor[Place]":
        """An empty tensor has a place too, though no launch may have asked for one."""
        tensor, name = self._type_of(port, values), port.buffer
        if name in self._places:
            return _Tensor(self._places[name], tensor)
        place = self._machine.weight(name) if tensor.size else self._allocate(name, tensor)
        return _Tensor(place, tensor)

    def _type_of(self, port: Port, values: Mapping[str, int]) -> TensorType:
        whole = self._planner.type_of(port.buffer, values)
        tensor = TensorType(self._planner.evaluate(port.shape, values), whole.dtype)
        if bytes_of(tensor) != whole.bytes:
            raise Error(f"invalid program: {port.buffer!r} is a {whole}, and not a {tensor}")
        return tensor

    def _tensor_of_no_rows(self, port: Port, values: Mapping[str, int]) -> "_Tensor[Place]":
        dtype = self._planner.type_of(port.buffer, values).dtype
        tensor = TensorType((0, *self._planner.evaluate(port.shape[1:], values)), dtype)
        return _Tensor(self._machine.allocate((port.buffer, _STACK_ROOMS[0]), tensor), tensor)

    def _copied(self, port: Port, source: "_Tensor[Place]") -> "_Tensor[Place]":
        place = self._allocate(port.buffer, source.type)
        self._machine.copy(place, 0, source.place, source.type.bytes)
        return _Tensor(place, source.type)


@dataclass(frozen=True)
class _Tensor(Generic[Place]):
    place: Place
    type: TensorType


class _Stack(Generic[Place]):
    """The rows of a loop's trips so far. When its room is full, it moves to one twice as large."""

    tensor: _Tensor[Place]

    def __init__(self, machine: Machine[Place], name: str, most: int, where: str) -> None:
        self._machine, self._name, self._most, self._where = machine, name, most, where
        self._count = self._capacity = self._moves = 0

    def append(self, row: _Tensor[Place]) -> None:
        shape, size = row.type.shape, row.type.bytes
        if self._count and (first := self.tensor.type.shape[1:]) != shape:
            complaint = f"trip {self._count} gives a row of shape {shape} to a stack of {first}"
            raise DataError(complaint, self._where or None)
        place = self._grown(row.type) if self._count == self._capacity else self.tensor.place
        self._machine.copy(place, self._count * size, row.place, size)
        self._count += 1
        self.tensor = _Tensor(place, TensorType((self._count, *shape), row.type.dtype))

    def _grown(self, row: TensorType) -> Place:
        wanted = max(2 * self._capacity, _FIRST_STACK_BYTES // max(row.bytes, 1), 1)
        self._capacity, self._moves = min(wanted, self._most), self._moves + 1
        room = TensorType((self._capacity * row.size,), row.dtype)
        place = self._machine.allocate((self._name, _STACK_ROOMS[self._moves % 2]), room)
        if self._count:
            self._machine.copy(place, 0, self.tensor.place, self.tensor.type.bytes)
        return place
