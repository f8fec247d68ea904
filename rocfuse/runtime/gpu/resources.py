"""Driver objects that are released when their Python owner goes."""

import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby

import numpy as np

from rocfuse.runtime.format.packing import raw_bytes
from rocfuse.runtime.gpu.driver import Driver, Handle, KernelCall, OutOfMemory
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Array, TensorType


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
        self.size = size

    def upload(self, array: Array, stream: int, offset: int = 0) -> None:
        if array.size:
            data = raw_bytes(array)
            self.driver.upload(self.address + offset, data.ctypes.data, data.size, stream)

    def download(self, type: TensorType, stream: int) -> Array:
        array = np.empty(type.shape, type.dtype.numpy)
        if array.size:
            self.driver.download(array.ctypes.data, self.address, array.nbytes, stream)
        return array


class GrowingMemory:
    """Memory as large as the largest reservation. Growing moves it and loses its contents."""

    def __init__(self, driver: Driver, purpose: str) -> None:
        self._driver, self._purpose = driver, purpose
        self.memory: Memory | None = None
        self.address = self.size = 0

    def reserve(self, size: int) -> Memory:
        if self.memory is None or size > self.size:
            outgrown = self.size
            # Without other owners this frees it, after a wait for the work that is queued.
            self.memory, self.address, self.size = None, 0, 0
            self.memory = successor(self._driver, outgrown, size, self._purpose)
            self.address, self.size = self.memory.address, self.memory.size
        return self.memory


def successor(driver: Driver, outgrown: int, size: int, purpose: str) -> Memory:
    """Leave room to spare if possible, so that a size that creeps up seldom allocates."""
    if (roomy := outgrown + outgrown // 2) > size:
        with suppress(OutOfMemory):
            return Memory(driver, roomy, purpose)
    return Memory(driver, size, purpose)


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


class Mark:
    """Like an `Event`, but lent by a pool."""

    __slots__ = ("_pool", "handle")

    def __init__(self, pool: "EventPool", handle: Handle) -> None:
        self._pool, self.handle = pool, handle

    def __del__(self) -> None:
        self._pool.idle.append(self.handle)


class EventPool:
    """Making and destroying an event takes longer than launching a graph, so runs reuse them."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._owned: list[Resource] = []
        self.idle: list[Handle] = []
        """Any thread may append to this."""

    def record(self, stream: int) -> Mark:
        driver = self._driver
        if not self.idle:
            event = driver.create_event(timed=False)
            self._owned.append(Resource(driver, event, driver.destroy_event, wait=False))
            self.idle.append(event)
        mark = Mark(self, self.idle.pop())
        driver.record(mark.handle, stream)
        return mark


def uses_graphs() -> bool:
    """Some releases of ROCm replay graphs wrongly, so they can be turned off."""
    if (setting := os.environ.get("ROCFUSE_GRAPHS") or "1") not in ("0", "1"):
        raise Error(f"ROCFUSE_GRAPHS must be 0 or 1, not {setting!r}")
    return setting == "1"


class LaunchGraph:
    """Kernel calls to replay. Any that the driver's graphs cannot hold run between graphs."""

    def __init__(self, driver: Driver, calls: Sequence[KernelCall]) -> None:
        is_on = uses_graphs()

        def stands_alone(call: KernelCall) -> bool:
            return not is_on or (call.launch.cooperative and not driver.has_cooperative_graphs)

        self._driver = driver
        self._owners = [call.owner for call in calls if call.owner is not None]
        self._parts: list[Resource | KernelCall] = []
        for alone, run in groupby(calls, stands_alone):
            if alone:
                self._parts += run
            else:
                graph = driver.create_graph(list(run))
                self._parts.append(Resource(driver, graph, driver.destroy_graph))

    def launch(self, stream: int) -> None:
        for part in self._parts:
            if isinstance(part, KernelCall):
                self._driver.launch(part, stream)
            else:
                self._driver.launch_graph(part.handle, stream)

    def release(self) -> None:
        for part in self._parts:
            if isinstance(part, Resource):
                part.release()
