"""Results that stay on the GPU, and the reuse of their memory."""

import weakref
from collections import deque
from dataclasses import dataclass, field

from rocfuse.runtime import dlpack
from rocfuse.runtime.gpu.driver import DEFAULT_STREAM, PER_THREAD_STREAM, Driver, OutOfMemory
from rocfuse.runtime.gpu.faults import Verdict
from rocfuse.runtime.gpu.resources import Event, Mark, Memory, successor
from rocfuse.runtime.gpu.tensors import stream_handle
from rocfuse.types.datatypes import Array, TensorType

MAX_IDLE_BLOCKS = 64
MAX_UNUSABLE_BLOCKS = 4
"""How many blocks may wait for their readers before a run waits for the device instead."""
_SMALL_BYTES = 4096
_UNKNOWN_STREAM = -1
"""What a DLPack consumer passes when it will do its own waiting."""


@dataclass(eq=False)
class Block:
    memory: Memory
    readers: set[int] = field(default_factory=set)
    """The streams that it was exported to, where work on it may still be queued."""

    def is_ready_for(self, stream: int, size: int) -> bool:
        is_ordered = not self.readers or (self.readers == {stream} and stream != PER_THREAD_STREAM)
        return is_ordered and self.memory.size == size


class ResultPool:
    """Memory for one output. A block comes back when its array and every view of it are gone.

    A reader's work may be queued still, and its stream may have been destroyed, so that no event
    can be put on it. A block is therefore reused at once only if its readers are the run's own
    stream or the default one, and otherwise after a wait for the whole device.

    An output's size may vary from run to run. A block serves any result that fills a third of it.
    """

    def __init__(self, driver: Driver, name: str) -> None:
        self._driver, self._purpose = driver, f"output {name!r}"
        self._idle: list[Block] = []
        self.returned: deque[Block] = deque()
        """Finalizers append to this. They may run in any thread, and cannot take a lock."""

    def take(self, stream: int, size: int) -> Block:
        """A block that work queued on `stream` from now on may overwrite."""
        while self.returned:
            self._idle.append(self.returned.popleft())
        # A loop comes here in every run, so its case is decided first.
        if len(self._idle) == 1 and self._idle[0].is_ready_for(stream, size):
            self._idle[0].readers.clear()
            return self._idle.pop()
        safe = {stream, DEFAULT_STREAM} - {PER_THREAD_STREAM}
        fitting = [block for block in self._idle if size <= block.memory.size <= _most_for(size)]
        usable = [block for block in fitting if block.readers <= safe]
        if not usable and len(fitting) < MAX_UNUSABLE_BLOCKS:
            try:
                return Block(self._allocate(size))
            except OutOfMemory:
                if not self._idle:
                    raise
            if not fitting:
                self._idle.clear()
                return Block(self._allocate(size))
        if not usable:
            self._driver.synchronize()
            usable = fitting
            for block in usable:
                block.readers.clear()
        # Always the same choice, so that a loop meets the same addresses and replays its graphs.
        block = min(usable, key=lambda block: block.memory.address)
        if block.readers - {stream}:
            read = Event(self._driver, DEFAULT_STREAM)
            self._driver.stream_wait(stream, read.handle)
        self._idle.remove(block)
        block.readers.clear()
        del self._idle[MAX_IDLE_BLOCKS:]
        return block

    def _allocate(self, size: int) -> Memory:
        """The new block takes the place of idle ones that are just too small."""
        sizes = [x.memory.size for x in self._idle if size // 2 < x.memory.size < size]
        self._idle = [x for x in self._idle if x.memory.size not in sizes][:MAX_IDLE_BLOCKS]
        return successor(self._driver, max(sizes, default=0), size, self._purpose)


def _most_for(size: int) -> int:
    return max(3 * size, _SMALL_BYTES)


def _give_back(to: weakref.ref[ResultPool], block: Block) -> None:
    if (pool := to()) is not None:
        pool.returned.append(block)


class DeviceArray:
    """A result in GPU memory. Pass it to `torch.from_dlpack` or the like, or to another run."""

    def __init__(
        self,
        pool: ResultPool,
        block: Block,
        type: TensorType,
        written: Mark,
        verdict: Verdict | None,
    ) -> None:
        self.type, self.shape, self.dtype = type, type.shape, type.dtype.numpy
        self._driver, self._block, self._written = block.memory.driver, block, written
        self._verdict = verdict
        # Not `__del__`: in a reference cycle, the memory's finalizer would run before it.
        weakref.finalize(self, _give_back, weakref.ref(pool), block).atexit = False

    def __repr__(self) -> str:
        return f"<DeviceArray {self.type} on {dlpack.describe(self._driver.device)}>"

    def __reduce__(self) -> str:
        # A copy would give the block back while the original still uses it.
        raise TypeError("a DeviceArray cannot be copied or pickled; use its numpy() method")

    def numpy(self) -> Array:
        """Waits for the run, and copies the result to the host. Raises if it met bad data."""
        with self._driver.current():
            self._driver.host_wait(self._written.handle)
            if self._verdict is not None:
                self._verdict.enforce()
            return self._block.memory.download(self.type, DEFAULT_STREAM)

    def __dlpack_device__(self) -> dlpack.Device:
        return self._driver.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: dlpack.Device | None = None,
        copy: bool | None = None,
    ) -> object:
        driver = self._driver
        if copy or (dl_device is not None and tuple(dl_device) != driver.device):
            raise BufferError("a DeviceArray is only shared in place; numpy() makes a host copy")
        reader = _UNKNOWN_STREAM if stream == _UNKNOWN_STREAM else stream_handle(stream)
        self._block.readers.add(reader)
        if reader != _UNKNOWN_STREAM:
            with driver.current():
                if driver.is_capturing(reader):
                    # A capture cannot wait on work outside it, and its graph may run anywhere.
                    self._block.readers.add(_UNKNOWN_STREAM)
                else:
                    driver.stream_wait(reader, self._written.handle)
        versioned = max_version is not None and max_version[0] >= 1
        return dlpack.export(self, self._block.memory.address, self.type, driver.device, versioned)
