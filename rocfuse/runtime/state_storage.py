"""Where a Program's state lies: in host memory, or on the GPU of whatever runs it."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from rocfuse.runtime.faults import DataError
from rocfuse.types.datatypes import Array, TensorType


class Storage(Protocol):
    """The buffers on one device. No run may be using them while they are read or changed."""

    places: Mapping[str, Any]
    """It is replaced, and never changed, when a buffer moves."""

    def clear(self, name: str, tensor: TensorType) -> None: ...

    def put(self, name: str, array: Array) -> None: ...

    def get(self, name: str, tensor: TensorType) -> Array: ...


class Runner(Protocol):
    """A Program on a GPU, whose runs may still be queued."""

    def storage(self, last: Storage) -> Storage:
        """Memory that its kernels can use: `last` if that is."""

    def wait(self) -> None: ...

    def last_fault(self, look: bool) -> DataError | None:
        """The last that it has raised. With `look`, it first raises any that is recorded."""


class HostStorage:
    def __init__(self) -> None:
        self.places: Mapping[str, Array] = {}

    def clear(self, name: str, tensor: TensorType) -> None:
        self.places = {**self.places, name: np.zeros(tensor.shape, tensor.dtype.numpy)}

    def put(self, name: str, array: Array) -> None:
        self.places = {**self.places, name: np.array(array, order="C")}

    def get(self, name: str, tensor: TensorType) -> Array:
        return self.places[name]
