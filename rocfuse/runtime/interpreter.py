"""Running a host program. A GPU and the simulator differ only in the machine that they supply."""

import math
from collections.abc import Mapping, Sequence
from typing import Generic

from rocfuse.runtime.format.template import Port
from rocfuse.runtime.format.validation import bytes_of
from rocfuse.runtime.machine import STACK_ROOMS, STATE_ROOMS, Machine, Place, Placed, Room
from rocfuse.runtime.shapes.bodies import BodyPlan, ControlPlan
from rocfuse.runtime.shapes.planner import Planner, spelled
from rocfuse.runtime.shapes.solving import unchecked
from rocfuse.runtime.stacks import Stack
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Shape, TensorType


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
        conditions = unchecked(planner.conditions[following], values)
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
                conditions = unchecked(conditions, values)
            following += 1
            for control in planner.controls[number]:
                self._control(control, values)
                conditions = unchecked(conditions, values)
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
    ) -> list[Placed[Place]]:
        """The branch writes straight into the results."""
        body = control.bodies[not condition]
        for inner, outer in zip(body.form.results, control.form.results):
            self._rooms[inner.buffer] = self._rooms.get(outer.buffer, outer.buffer)
        return self._call(body, [self._tensor(x, values) for x in body.form.operands], values)

    def _loop(
        self, control: ControlPlan, trips: int, values: Mapping[str, int]
    ) -> list[Placed[Place]]:
        """Carried values take turns in two rooms each, so that the trips replay two graphs."""
        form, [body], count = control.form, control.bodies, control.form.carried
        operands = [self._tensor(x, values) for x in body.form.operands]
        stacks = [Stack(self._machine, x.buffer, trips, form.where) for x in form.results[count:]]
        for trip in range(trips):
            for port in body.form.results[:count]:
                self._rooms[port.buffer] = port.buffer, STATE_ROOMS[trip % 2]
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
        self, body: BodyPlan, operands: Sequence[Placed[Place]], outer: Mapping[str, int]
    ) -> list[Placed[Place]]:
        values = dict(outer)
        passed = self._planner.evaluate((x for x, _ in body.form.extents), outer)
        body.entry.bind([*passed, *(n for x in operands for n in x.type.shape)], values)
        for port, operand in zip(body.form.arguments, operands):
            self._places[port.buffer] = operand.place
            self._type_of(port, values)
        self.stages(body.stages, values)
        return [self._tensor(port, values) for port in body.form.results]

    def _tensor(self, port: Port, values: Mapping[str, int]) -> Placed[Place]:
        """An empty tensor has a place too, though no launch may have asked for one."""
        tensor, name = self._type_of(port, values), port.buffer
        if name in self._places:
            return Placed(self._places[name], tensor)
        place = self._machine.weight(name) if tensor.size else self._allocate(name, tensor)
        return Placed(place, tensor)

    def _type_of(self, port: Port, values: Mapping[str, int]) -> TensorType:
        whole = self._planner.type_of(port.buffer, values)
        tensor = TensorType(self._planner.evaluate(port.shape, values), whole.dtype)
        if bytes_of(tensor) != whole.bytes:
            raise Error(f"invalid program: {port.buffer!r} is a {whole}, and not a {tensor}")
        return tensor

    def _tensor_of_no_rows(self, port: Port, values: Mapping[str, int]) -> Placed[Place]:
        dtype = self._planner.type_of(port.buffer, values).dtype
        tensor = TensorType((0, *self._planner.evaluate(port.shape[1:], values)), dtype)
        return Placed(self._machine.allocate((port.buffer, STACK_ROOMS[0]), tensor), tensor)

    def _copied(self, port: Port, source: Placed[Place]) -> Placed[Place]:
        place = self._allocate(port.buffer, source.type)
        self._machine.copy(place, 0, source.place, source.type.bytes)
        return Placed(place, source.type)
