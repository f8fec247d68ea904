"""A Program's state in the memory of one GPU."""

from collections.abc import Mapping

import numpy as np

from rocfuse.runtime.gpu.driver import DEFAULT_STREAM, Driver
from rocfuse.runtime.gpu.resources import Memory
from rocfuse.types.datatypes import Array, TensorType

_ZEROS = 2**16
"""The bytes of zeros that are uploaded. The GPU copies them onward."""


class GpuStorage:
    """A buffer keeps its address while it keeps its size, so that graphs stay valid."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.places: Mapping[str, int] = {}
        self._memories: dict[str, Memory] = {}

    def clear(self, name: str, tensor: TensorType) -> None:
        with self.driver.current():
            memory, done = self._memory(name, tensor.bytes), min(tensor.bytes, _ZEROS)
            memory.upload(np.zeros(done, np.uint8), DEFAULT_STREAM)
            while (count := min(done, tensor.bytes - done)) > 0:
                self.driver.copy(memory.address + done, memory.address, count, DEFAULT_STREAM)
                done += count
            self.driver.synchronize()

    def put(self, name: str, array: Array) -> None:
        with self.driver.current():
            self._memory(name, array.nbytes).upload(array, DEFAULT_STREAM)

    def get(self, name: str, tensor: TensorType) -> Array:
        with self.driver.current():
            return self._memories[name].download(tensor, DEFAULT_STREAM)

    def _memory(self, name: str, size: int) -> Memory:
        if name not in self._memories or self._memories[name].size != size:
            self._memories[name] = Memory(self.driver, size, f"the state {name!r}")
            self.places = {**self.places, name: self._memories[name].address}
        return self._memories[name]
