"""What a host program runs on. A GPU and the simulator each supply a machine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from rocfuse.runtime.shapes.resolving import LaunchList
from rocfuse.types.datatypes import TensorType

Place = TypeVar("Place")
"""How a machine refers to a buffer: by an address, or by an array."""
Room = str | tuple[str, int]
"""The name of a buffer, or that and the number of one of the spare rooms that loops use."""
STATE_ROOMS, STACK_ROOMS = (0, 1), (2, 3)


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


@dataclass(frozen=True)
class Placed(Generic[Place]):
    """A tensor in a machine's memory."""

    place: Place
    type: TensorType
