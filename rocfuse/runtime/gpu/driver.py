"""The little that the runtime asks of a GPU driver. HIP and CUDA differ only below this line."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from rocfuse.runtime.dlpack import Device
from rocfuse.runtime.format.manifest import Launch
from rocfuse.support.errors import Error

Handle = Any
"""A driver's own object for a module, a function, an event or a graph."""

DEFAULT_STREAM = 0
PER_THREAD_STREAM = 2
"""In both drivers, a handle that means a different stream in each thread."""


class OutOfMemory(Error):
    """The driver could not allocate."""


@dataclass(slots=True, eq=False)
class KernelCall:
    """A launch with its arguments laid out as both drivers take them."""

    function: Handle
    launch: Launch
    parameters: int
    """The address of `kernelParams`: an array of pointers to the arguments."""
    memory: object
    """It keeps the arguments and the pointers alive."""
    owner: object = None
    """The owner of any memory on the GPU that is this call's alone."""


def kernel_calls(
    functions: Mapping[str, Handle], launches: Sequence[Launch], addresses: Mapping[Any, int]
) -> list[KernelCall]:
    """`functions` are by kernel, and `addresses` by buffer. All the calls share two arrays."""
    arguments = list(chain.from_iterable([launch.args for launch in launches]))
    # A driver reads as many bytes as the parameter has, so one little-endian slot of
    # 64 bits serves a pointer, an i64 and an i32 alike.
    slots = np.fromiter(map(addresses.get, arguments, arguments), np.int64, len(arguments))
    pointers = slots.ctypes.data + np.arange(0, slots.nbytes, 8, dtype=np.int64)
    calls, memory, start = [], (slots, pointers), pointers.ctypes.data
    for launch in launches:
        calls.append(KernelCall(functions[launch.kernel], launch, start, memory))
        start += 8 * len(launch.args)
    return calls


class Driver(ABC):
    """One GPU. Addresses and streams are integers, and every failure is an `Error`.

    Call the other methods inside `with driver.current()`.
    """

    name: str
    """The product, such as "AMD Instinct MI300X"."""
    arch: str
    compute_units: int
    device: Device
    dlpack_default_stream: int
    """What DLPack calls the default stream of this kind of device."""
    has_cooperative_graphs: bool
    """Whether a launch stays cooperative as a node of `create_graph`."""

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Makes this the thread's GPU, and restores the caller's afterwards."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for every stream of the GPU."""

    def owns_all_memory(self) -> bool:
        """Whether `require_own` would accept every address."""
        return True

    def require_own(self, address: int, what: str) -> None:  # noqa: B027
        """Refuses memory whose streams this driver cannot be ordered with."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, size: int) -> int:
        """May raise `OutOfMemory`."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def allocate_mapped(self, size: int) -> tuple[int, int]:
        """Host memory that kernels can write: its address on the host, and on the GPU."""

    @abstractmethod
    def free_mapped(self, host_address: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, host_address: int, size: int, stream: int) -> None:
        """Copies in the stream's order, and returns when that is done."""

    @abstractmethod
    def download(self, host_address: int, address: int, size: int, stream: int) -> None:
        """Copies in the stream's order, and returns when that is done."""

    @abstractmethod
    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        """Queues a copy within the GPU."""

    @abstractmethod
    def load_module(self, image: bytes) -> Handle: ...

    @abstractmethod
    def unload_module(self, module: Handle) -> None: ...

    @abstractmethod
    def function(self, module: Handle, name: str, dynamic_lds_bytes: int) -> Handle:
        """A kernel that may be launched with up to that much dynamic LDS."""

    @abstractmethod
    def resident_workgroups(self, function: Handle, threads: int, dynamic_lds_bytes: int) -> int:
        """The largest grid of a cooperative launch; 0 if the GPU has no such launches."""

    @abstractmethod
    def launch(self, call: KernelCall, stream: int) -> None: ...

    @abstractmethod
    def create_graph(self, calls: Sequence[KernelCall]) -> Handle:
        """An executable graph of the calls, each after the one before.

        It is built node by node: capturing a stream would make any other thread's wait for
        the device fail in the meantime.
        """

    @abstractmethod
    def launch_graph(self, graph: Handle, stream: int) -> None: ...

    @abstractmethod
    def destroy_graph(self, graph: Handle) -> None: ...

    @abstractmethod
    def is_capturing(self, stream: int) -> bool: ...

    @abstractmethod
    def create_event(self, timed: bool) -> Handle: ...

    @abstractmethod
    def destroy_event(self, event: Handle) -> None: ...

    @abstractmethod
    def record(self, event: Handle, stream: int) -> None: ...

    @abstractmethod
    def stream_wait(self, stream: int, event: Handle) -> None:
        """Holds back the stream's later work, but not the host, until the event."""

    @abstractmethod
    def host_wait(self, event: Handle) -> None: ...

    @abstractmethod
    def has_happened(self, event: Handle) -> bool: ...

    @abstractmethod
    def elapsed_seconds(self, start: Handle, end: Handle) -> float: ...
