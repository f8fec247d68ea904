"""Running a host program. A GPU and the simulator differ only in the machine that they supply."""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar

from rocfuse.runtime.shapes.planner import Planner, spelled
from rocfuse.runtime.shapes.resolving import LaunchList
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Shape, TensorType

Place = TypeVar("Place")
"""How a machine refers to a buffer: by an address, or by an array."""


class Machine(Protocol[Place]):
    def allocate(self, name: str, tensor: TensorType) -> Place:
        """Room for an output or a carried buffer, which lasts to the end of the run."""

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
    values = dict(values)
    types: dict[str, TensorType] = {}
    for number, readings in enumerate(planner.readings):
        plan = planner.stage(number, values)
        for name, tensor in plan.fresh.items():
            if shapes.get(name, tensor.shape) != tensor.shape:
                expected = f"expected {tensor.shape} for {spelled(values)}"
                raise Error(f"output {name!r} has shape {shapes[name]}, {expected}")
            if name not in places:
                places[name] = machine.allocate(name, tensor)
        types.update(plan.fresh)
        machine.launch(plan, places, values)
        if readings:
            found = machine.read([places[reading.buffer] for reading in readings])
            for reading, integer in zip(readings, found):
                reading.bind(integer, values)
    return {name: types[name] for name in planner.outputs}
