"""Driver objects that are released when their Python owner goes."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from rocfuse.datatypes import Array, TensorType
from rocfuse.errors import Error
from rocfuse.runtime.gpu.driver import Driver, Handle, KernelCall, OutOfMemory
from rocfuse.runtime.packing import raw_bytes


class Resource:
    def __init__(
        self, driver: Driver, handle: Handle, destroy: Callable[[Handle], None], wait: bool = True
    ) -> None:
        self.driver, self.handle = driver, handle
        self.release = weakref.finalize(self, _release, driver, handle, destroy, wait)
        self.release.atexit = False  # the driver may be shutting down, and frees everything anyway


def _release(driver: Driver, handle: Handle, destroy: Callable[[Handle], None], wait: bool) -> None:
    # After a kernel's fault every call fails, and the run that met the fault has reported it.
    with suppress(Error), driver.current():
        if wait:
            driver.synchronize()
        destroy(handle)


class Memory(Resource):
    def __init__(self, driver: Driver, size: int, purpose: str) -> None:
        try:
            self.address = driver.allocate(max(size, 1))
        except OutOfMemory:
            raise OutOfMemory(
                f"not enough memory on GPU {driver.device[1]} ({driver.name}) for {purpose}: "
                f"{_amount(size)} needed, {_amount(driver.free_bytes())} free"
            ) from None
        super().__init__(driver, self.address, driver.free)

    def upload(self, array: Array, stream: int, offset: int = 0) -> None:
        if array.size:
            data = raw_bytes(array)
            self.driver.upload(self.address + offset, data.ctypes.data, data.size, stream)

    def download(self, type: TensorType, stream: int) -> Array:
        array = np.empty(type.shape, type.dtype.numpy)
        if array.size:
            self.driver.download(array.ctypes.data, self.address, array.nbytes, stream)
        return array


def _amount(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift:
            return f"{size / (1 << shift):.2f} {unit}"
    return f"{size} bytes"


class Event(Resource):
    """The point that a stream's queue has reached now."""

    def __init__(self, driver: Driver, stream: int, timed: bool = False) -> None:
        super().__init__(driver, driver.create_event(timed), driver.destroy_event, wait=False)
        driver.record(self.handle, stream)


class Graph(Resource):
    def __init__(self, driver: Driver, calls: Sequence[KernelCall]) -> None:
        super().__init__(driver, driver.create_graph(calls), driver.destroy_graph)

    def launch(self, stream: int) -> None:
        self.driver.launch_graph(self.handle, stream)
