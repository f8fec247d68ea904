"""AMD GPUs, through `rocm.bindings.hip`."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rocfuse.runtime import dlpack
from rocfuse.runtime.gpu import hip_library
from rocfuse.runtime.gpu.driver import Driver, Handle, KernelCall, OutOfMemory
from rocfuse.support.errors import Error
from rocfuse.targets.target_ids import TargetId


class HipDriver(Driver):
    dlpack_default_stream = 0
    # HIP stores a node's cooperative attribute, but only a captured node is launched that way.
    has_cooperative_graphs = False

    def __init__(self, api: Any, gpu: int | None) -> None:
        self._api = api
        # The bindings take this function's argument for a result, and so cannot pass one.
        self._exchange_capture_mode = hip_library.attach(api).hipThreadExchangeStreamCaptureMode
        self._success = api.hipError_t.hipSuccess
        self._not_capturing = api.hipStreamCaptureStatus.hipStreamCaptureStatusNone
        self._relaxed = int(api.hipStreamCaptureMode.hipStreamCaptureModeRelaxed)
        status, count = api.hipGetDeviceCount()
        if status != api.hipError_t.hipSuccess or not count:
            raise Error(f"HIP finds no AMD GPU ({status.name})")
        if gpu is None:
            gpu = self._call(api.hipGetDevice)
        properties = self._call(api.hipGetDeviceProperties, gpu)
        self.name = _text(properties.name)
        self.arch = TargetId.parse(_text(properties.gcnArchName)).processor
        self.device = (dlpack.ROCM, gpu)
        self._processors = properties.multiProcessorCount
        # On RDNA, HIP counts workgroup processors, which have two compute units each.
        self.compute_units = self._processors * (1 if self.arch.startswith("gfx9") else 2)
        self._can_cooperate = properties.cooperativeLaunch

    def _call(self, function: Any, *arguments: object) -> Any:
        """The first result of a HIP function, if it has one."""
        results = function(*arguments)
        if (status := results[0]) == self._success:
            return results[1] if len(results) > 1 else None
        self._api.hipGetLastError()  # or torch would take this error for its own
        kind = OutOfMemory if status == self._api.hipError_t.hipErrorOutOfMemory else Error
        raise kind(f"{function.__name__} failed with {status.name}")

    @contextmanager
    def current(self) -> Iterator[None]:
        callers, own = self._call(self._api.hipGetDevice), self.device[1]
        if callers != own:
            self._call(self._api.hipSetDevice, own)
        # In the default mode, allocating or freeing ends any capture that is going on elsewhere.
        mode = ctypes.byref(ctypes.c_int(self._relaxed))
        self._exchange_capture_mode(mode)
        try:
            yield
        finally:
            self._exchange_capture_mode(mode)
            if callers != own:
                self._api.hipSetDevice(callers)

    def synchronize(self) -> None:
        # hipDeviceSynchronize ends every capture in any mode. Freeing waits too, and ends none.
        self._call(self._api.hipHostFree, self._call(self._api.hipHostMalloc, 1, 0))

    def owns_all_memory(self) -> bool:
        return len(hip_library.loaded_copies()) <= 1

    def require_own(self, address: int, what: str) -> None:
        if not self.owns_all_memory():
            copies = hip_library.loaded_copies()
            status, _, size = self._api.hipMemGetAddressRange(address)
            # HIP counts memory that another client of its HSA runtime made as one endless range.
            if status != self._api.hipError_t.hipSuccess or size >= 1 << 63:
                self._api.hipGetLastError()
                raise Error(
                    f"{what} belongs to another copy of the HIP library than rocfuse uses (the "
                    f"process has {' and '.join(copies)}); import the library that made it "
                    "before rocfuse first uses a GPU"
                )

    def free_bytes(self) -> int:
        return int(self._call(self._api.hipMemGetInfo))

    def allocate(self, size: int) -> int:
        return int(self._call(self._api.hipMalloc, size))

    def free(self, address: int) -> None:
        self._call(self._api.hipFree, address)

    def allocate_mapped(self, size: int) -> tuple[int, int]:
        # Memory that is not coherent may stay in the GPU's cache after a wait for an event.
        flags = self._api.hipHostMallocMapped | self._api.hipHostMallocCoherent
        host = int(self._call(self._api.hipHostMalloc, size, flags))
        return host, int(self._call(self._api.hipHostGetDevicePointer, host, 0))

    def free_mapped(self, host_address: int) -> None:
        self._call(self._api.hipHostFree, host_address)

    def upload(self, address: int, host_address: int, size: int, stream: int) -> None:
        self._call(self._api.hipMemcpyHtoDAsync, address, host_address, size, stream)
        self._call(self._api.hipStreamSynchronize, stream)

    def download(self, host_address: int, address: int, size: int, stream: int) -> None:
        self._call(self._api.hipMemcpyDtoHAsync, host_address, address, size, stream)
        self._call(self._api.hipStreamSynchronize, stream)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        self._call(self._api.hipMemcpyDtoDAsync, target, source, size, stream)

    def load_module(self, image: bytes) -> Handle:
        return self._call(self._api.hipModuleLoadData, image)

    def unload_module(self, module: Handle) -> None:
        self._call(self._api.hipModuleUnload, module)

    def function(self, module: Handle, name: str, dynamic_lds_bytes: int) -> Handle:
        # An AMD kernel may use all of the LDS without asking first.
        return self._call(self._api.hipModuleGetFunction, module, name.encode())

    def resident_workgroups(self, function: Handle, threads: int, dynamic_lds_bytes: int) -> int:
        occupancy = self._api.hipModuleOccupancyMaxActiveBlocksPerMultiprocessor
        each = self._call(occupancy, function, threads, dynamic_lds_bytes)
        return int(each * self._processors) if self._can_cooperate else 0

    def launch(self, call: KernelCall, stream: int) -> None:
        launch = call.launch
        shape = (*launch.grid, *launch.block, launch.dynamic_lds_bytes)
        arguments = (call.function, *shape, stream, call.parameters)
        if not launch.cooperative:
            self._call(self._api.hipModuleLaunchKernel, *arguments, None)
            return
        before = self._last_captured(stream)
        self._call(self._api.hipModuleLaunchCooperativeKernel, *arguments)
        # HIP 6.3 reports success, runs the kernel at once, and leaves it out of the graph.
        if before is not None and self._last_captured(stream) == before:
            raise Error(
                "this version of HIP cannot capture a cooperative launch; "
                'compile the model again, with recurrence="auto" or "per-step"'
            )

    def _last_captured(self, stream: int) -> list[int] | None:
        """The nodes that the stream's next one would follow. None if it is not being captured."""
        if not self.is_capturing(stream):
            return None
        nodes = ctypes.POINTER(ctypes.c_void_p)()
        *_, count = self._api.hipStreamGetCaptureInfo_v2(stream, ctypes.addressof(nodes))
        return list(nodes[:count]) if count else []

    def create_graph(self, calls: Sequence[KernelCall]) -> Handle:
        graph = self._call(self._api.hipGraphCreate, 0)
        try:
            previous = (ctypes.c_void_p * 1)()
            for index, call in enumerate(calls):
                after = (previous, 1) if index else (None, 0)
                node = self._kernel_node(call)
                previous[0] = int(self._call(self._api.hipGraphAddKernelNode, graph, *after, node))
            return self._call(self._api.hipGraphInstantiateWithFlags, graph, 0)
        finally:
            self._api.hipGraphDestroy(graph)

    def _kernel_node(self, call: KernelCall) -> Any:
        node = self._api.hipKernelNodeParams()
        node.func = int(call.function)
        node.gridDim.x, node.gridDim.y, node.gridDim.z = call.launch.grid
        node.blockDim.x, node.blockDim.y, node.blockDim.z = call.launch.block
        node.sharedMemBytes = call.launch.dynamic_lds_bytes
        node.kernelParams = call.parameters
        return node

    def launch_graph(self, graph: Handle, stream: int) -> None:
        self._call(self._api.hipGraphLaunch, graph, stream)

    def destroy_graph(self, graph: Handle) -> None:
        self._call(self._api.hipGraphExecDestroy, graph)

    def is_capturing(self, stream: int) -> bool:
        try:
            status = self._call(self._api.hipStreamIsCapturing, stream)
        except ValueError:
            # When the call fails, the bindings choke on its unset result and lose the status.
            (failure,) = self._api.hipGetLastError()
            raise Error(f"hipStreamIsCapturing failed with {failure.name}") from None
        return bool(status != self._not_capturing)

    def create_event(self, timed: bool) -> Handle:
        flags = self._api.hipEventDefault if timed else self._api.hipEventDisableTiming
        return self._call(self._api.hipEventCreateWithFlags, flags)

    def destroy_event(self, event: Handle) -> None:
        self._call(self._api.hipEventDestroy, event)

    def record(self, event: Handle, stream: int) -> None:
        self._call(self._api.hipEventRecord, event, stream)

    def stream_wait(self, stream: int, event: Handle) -> None:
        self._call(self._api.hipStreamWaitEvent, stream, event, 0)

    def host_wait(self, event: Handle) -> None:
        self._call(self._api.hipEventSynchronize, event)

    def has_happened(self, event: Handle) -> bool:
        (status,) = self._api.hipEventQuery(event)
        if status == self._api.hipError_t.hipErrorNotReady:
            self._api.hipGetLastError()
            return False
        self.host_wait(event)  # returns at once, or raises the error that the query met
        return True

    def elapsed_seconds(self, start: Handle, end: Handle) -> float:
        return float(self._call(self._api.hipEventElapsedTime, start, end)) / 1000


def _text(field: str | bytes) -> str:
    """Older bindings give a text field as bytes."""
    return field if isinstance(field, str) else field.partition(b"\0")[0].decode()
