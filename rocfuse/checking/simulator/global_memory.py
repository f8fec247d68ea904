"""A kernel argument in global memory, with the record of which thread wrote each element."""

import tempfile
from typing import Any

import numpy as np

from rocfuse.checking.simulator.addressing import Access, Region, Runs, checked_index
from rocfuse.checking.simulator.batch import Batch, coordinates
from rocfuse.checking.simulator.faults import Violation, first_true
from rocfuse.checking.simulator.values import spread
from rocfuse.runtime.format.manifest import ALIGNMENT
from rocfuse.types.datatypes import Array


class GlobalBuffer:
    def __init__(
        self, name: str, position: int, data: Array, written: Array | None, is_output: bool
    ) -> None:
        self.name = name
        self.position = position
        self.dtype = data.dtype
        self._region = Region(name, 0, data.nbytes, ALIGNMENT)
        self._data = data
        self._written = written
        self._is_output = is_output
        self._writers: Array | None = None
        """For each element of an output, the number of the thread that wrote it, or 0."""

    def load(self, batch: Batch, access: Access, index: Array, mask: Array | None) -> Array:
        index = checked_index("read", self._region, access, index, mask)
        runs = Runs(index[0], access.items)
        if self._is_output:
            writers = runs.read(self._writers_for(batch))
            self._check_read(batch, index, mask, writers != batch.thread_numbers, writers)
        elif self._written is not None:
            self._check_read(batch, index, mask, ~runs.read(self._written), np.zeros(1, np.int8))
        return runs.read(self._data)

    def store(self, batch: Batch, access: Access, index: Array, value: Array) -> None:
        index = checked_index("write", self._region, access, index, batch.mask)
        starts, threads = spread(index, batch.shape)[0], batch.thread_numbers
        if batch.mask is not None:
            active = np.flatnonzero(spread(batch.mask, batch.shape))
            starts, threads = starts.take(active), threads.take(active)[np.newaxis]
            value = spread(value, (len(value), *batch.shape[1:])).reshape(len(value), -1)
            value = value.take(active, axis=1)
        if not self._is_output:
            problem = f"write at offset {starts.flat[0]} of {self.name}, which is not an output"
            raise _by_thread(batch, threads.flat[0], problem)
        runs, writers = Runs(starts, access.items), self._writers_for(batch)
        rivals = runs.read(writers)
        if not rivals.any() or not (clash := (rivals != 0) & (rivals != threads)).any():
            runs.write(writers, threads)
            rivals = runs.read(writers)
            clash = rivals != threads
        if clash.any():
            item, *at = first_true(clash)
            problem = (
                f"two threads write offset {starts[*at] + item} of {self.name}: "
                f"this one and {_describe(batch, rivals[item, *at])}"
            )
            raise _by_thread(batch, threads[0, *at], problem)
        runs.write(self._data, value)
        if self._written is not None:
            runs.write(self._written, np.ones(1, np.bool_))

    def unwritten(self) -> tuple[int, int]:
        """Count the elements that no thread has written, and find the first of them."""
        if self._writers is None:
            return self._data.size, 0
        missing = self._data.size - int(np.count_nonzero(self._writers))
        return missing, int(self._writers.argmin()) if missing else 0

    def _check_read(
        self, batch: Batch, index: Array, mask: Array | None, wrong: Array, writers: Array
    ) -> None:
        if (wrong := wrong if mask is None else wrong & mask).any():
            item, group, thread = first_true(wrong)
            place = f"offset {spread(index, batch.shape)[0, group, thread] + item} of {self.name}"
            if writer := spread(writers, wrong.shape)[item, group, thread]:
                problem = f"race: read of {place}, which {_describe(batch, writer)} writes"
            else:
                problem = f"read of unwritten memory at {place}"
            raise Violation(problem, group, thread)

    def _writers_for(self, batch: Batch) -> Array:
        if self._writers is None:
            self._writers = lazy_zeros(self._data.size, batch.thread_numbers.dtype)
        return self._writers


class AddressSpace:
    """What a null pointer stands for in the persistent kernel, which adds addresses to it."""

    _SPACING = 2**40

    def __init__(self) -> None:
        self._buffers: dict[int, Any] = {}

    def add(self, buffer: object) -> int:
        """Give the buffer an address."""
        self._buffers[address := (len(self._buffers) + 1) * self._SPACING] = buffer
        return address

    def at(self, address: Array) -> Any:
        """Find the buffer at the first thread's address."""
        if (first := int(address.flat[0])) not in self._buffers:
            raise Violation(f"no buffer starts at the address {first:#x}")
        return self._buffers[first]


def lazy_zeros(size: int, dtype: np.dtype[Any]) -> Array:
    if size * dtype.itemsize <= 2**30:
        return np.zeros(size, dtype)
    # The system may refuse that much memory even if little is touched, but not a sparse file.
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=(size,)))


def _describe(batch: Batch, number: int) -> str:
    workgroup, thread = divmod(int(number) - 1, batch.threads)
    return f"thread {thread} of workgroup {coordinates(workgroup, batch.grid)}"


def _by_thread(batch: Batch, number: int, problem: str) -> Violation:
    return Violation(problem, *first_true(batch.thread_numbers == number)[1:])
