"""Gathering a row from each trip of a loop, whose number of trips may not be known."""

from typing import Generic

from rocfuse.runtime.faults import DataError
from rocfuse.runtime.machine import STACK_ROOMS, Machine, Place, Placed
from rocfuse.types.datatypes import TensorType

FIRST_BYTES = 1 << 16


class Stack(Generic[Place]):
    """The rows of a loop's trips so far. When its room is full, it moves to one twice as large."""

    tensor: Placed[Place]

    def __init__(self, machine: Machine[Place], name: str, most: int, where: str) -> None:
        self._machine, self._name, self._most, self._where = machine, name, most, where
        self._count = self._capacity = self._moves = 0

    def append(self, row: Placed[Place]) -> None:
        shape, size = row.type.shape, row.type.bytes
        if self._count and (first := self.tensor.type.shape[1:]) != shape:
            complaint = f"trip {self._count} gives a row of shape {shape} to a stack of {first}"
            raise DataError(complaint, self._where or None)
        place = self._grown(row.type) if self._count == self._capacity else self.tensor.place
        self._machine.copy(place, self._count * size, row.place, size)
        self._count += 1
        self.tensor = Placed(place, TensorType((self._count, *shape), row.type.dtype))

    def _grown(self, row: TensorType) -> Place:
        wanted = max(2 * self._capacity, FIRST_BYTES // max(row.bytes, 1), 1)
        self._capacity, self._moves = min(wanted, self._most), self._moves + 1
        room = TensorType((self._capacity * row.size,), row.dtype)
        place = self._machine.allocate((self._name, STACK_ROOMS[self._moves % 2]), room)
        if self._count:
            self._machine.copy(place, 0, self.tensor.place, self.tensor.type.bytes)
        return place
