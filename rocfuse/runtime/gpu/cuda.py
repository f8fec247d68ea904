"""NVIDIA GPUs, through `cuda.bindings.driver`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from rocfuse.runtime import dlpack
from rocfuse.runtime.gpu.driver import Driver, Handle, KernelCall, OutOfMemory
from rocfuse.support.errors import Error


class CudaDriver(Driver):
    dlpack_default_stream = 1
    has_cooperative_graphs = True

    def __init__(self, api: Any, gpu: int | None) -> None:
        self._api = api
        try:
            (status,) = api.cuInit(0)
        except RuntimeError as problem:
            raise Error(
                f"the NVIDIA driver's library, libcuda, cannot be loaded ({problem})"
            ) from None
        if status != api.CUresult.CUDA_SUCCESS:
            raise Error(f"CUDA finds no NVIDIA GPU ({status.name})")
        self._success = status
        self._not_capturing = api.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
        if gpu is None:
            has_context = int(self._call(api.cuCtxGetCurrent))
            gpu = int(self._call(api.cuCtxGetDevice)) if has_context else 0
        device = self._call(api.cuDeviceGet, gpu)
        major, minor, self.compute_units, self._can_cooperate = (
            self._call(api.cuDeviceGetAttribute, attribute, device)
            for attribute in (
                api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH,
            )
        )
        self.name = self._call(api.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        self.arch = f"sm_{major}{minor}"
        self.device = (dlpack.CUDA, gpu)
        # The primary context is the one that torch uses. It is never released, as in the CUDA
        # runtime, because making it again for each Program would take most of a second.
        self._context = self._call(api.cuDevicePrimaryCtxRetain, device)

    def _call(self, function: Any, *arguments: object) -> Any:
        """The first result of a CUDA function, if it has one."""
        results = function(*arguments)
        if (status := results[0]) == self._success:
            return results[1] if len(results) > 1 else None
        kind = OutOfMemory if status == self._api.CUresult.CUDA_ERROR_OUT_OF_MEMORY else Error
        raise kind(f"{function.__name__} failed with {status.name}")

    def current(self) -> AbstractContextManager[None]:
        return self

    def __enter__(self) -> None:
        self._call(self._api.cuCtxPushCurrent, self._context)

    def __exit__(self, *exception: object) -> None:
        self._api.cuCtxPopCurrent()

    def synchronize(self) -> None:
        self._call(self._api.cuCtxSynchronize)

    def free_bytes(self) -> int:
        return int(self._call(self._api.cuMemGetInfo))

    def allocate(self, size: int) -> int:
        return int(self._call(self._api.cuMemAlloc, size))

    def free(self, address: int) -> None:
        self._call(self._api.cuMemFree, address)

    def allocate_mapped(self, size: int) -> tuple[int, int]:
        host = int(self._call(self._api.cuMemHostAlloc, size, self._api.CU_MEMHOSTALLOC_DEVICEMAP))
        return host, int(self._call(self._api.cuMemHostGetDevicePointer, host, 0))

    def free_mapped(self, host_address: int) -> None:
        self._call(self._api.cuMemFreeHost, host_address)

    def upload(self, address: int, host_address: int, size: int, stream: int) -> None:
        self._call(self._api.cuMemcpyHtoDAsync, address, host_address, size, stream)
        self._call(self._api.cuStreamSynchronize, stream)

    def download(self, host_address: int, address: int, size: int, stream: int) -> None:
        self._call(self._api.cuMemcpyDtoHAsync, host_address, address, size, stream)
        self._call(self._api.cuStreamSynchronize, stream)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        self._call(self._api.cuMemcpyDtoDAsync, target, source, size, stream)

    def load_module(self, image: bytes) -> Handle:
        # PTX is a C string; after a cubin, the terminator does no harm.
        return self._call(self._api.cuModuleLoadData, image + b"\0")

    def unload_module(self, module: Handle) -> None:
        self._call(self._api.cuModuleUnload, module)

    def function(self, module: Handle, name: str, dynamic_lds_bytes: int) -> Handle:
        function = self._call(self._api.cuModuleGetFunction, module, name.encode())
        if dynamic_lds_bytes:
            # The default limit of 48 KiB counts static shared memory too, so always ask.
            limit = self._api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call(self._api.cuFuncSetAttribute, function, limit, dynamic_lds_bytes)
        return function

    def resident_workgroups(self, function: Handle, threads: int, dynamic_lds_bytes: int) -> int:
        occupancy = self._api.cuOccupancyMaxActiveBlocksPerMultiprocessor
        each = self._call(occupancy, function, threads, dynamic_lds_bytes)
        return int(each * self.compute_units) if self._can_cooperate else 0

    def launch(self, call: KernelCall, stream: int) -> None:
        launch = call.launch
        shape = (*launch.grid, *launch.block, launch.dynamic_lds_bytes)
        arguments = (call.function, *shape, stream, call.parameters)
        if launch.cooperative:
            self._call(self._api.cuLaunchCooperativeKernel, *arguments)
        else:
            self._call(self._api.cuLaunchKernel, *arguments, 0)

    def create_graph(self, calls: Sequence[KernelCall]) -> Handle:
        graph = self._call(self._api.cuGraphCreate, 0)
        try:
            after: list[Handle] = []
            for call in calls:
                node = self._kernel_node(call)
                after = [
                    self._call(
                        self._api.cuGraphAddKernelNode, graph, after or None, len(after), node
                    )
                ]
                if call.launch.cooperative:
                    self._make_cooperative(*after)
            return self._call(self._api.cuGraphInstantiate, graph, 0)
        finally:
            self._api.cuGraphDestroy(graph)

    def _make_cooperative(self, node: Handle) -> None:
        value = self._api.CUkernelNodeAttrValue()
        value.cooperative = 1
        attribute = self._api.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        self._call(self._api.cuGraphKernelNodeSetAttribute, node, attribute, value)

    def _kernel_node(self, call: KernelCall) -> Any:
        node = self._api.CUDA_KERNEL_NODE_PARAMS()
        node.func = call.function
        node.gridDimX, node.gridDimY, node.gridDimZ = call.launch.grid
        node.blockDimX, node.blockDimY, node.blockDimZ = call.launch.block
        node.sharedMemBytes = call.launch.dynamic_lds_bytes
        node.kernelParams = call.parameters
        return node

    def launch_graph(self, graph: Handle, stream: int) -> None:
        self._call(self._api.cuGraphLaunch, graph, stream)

    def destroy_graph(self, graph: Handle) -> None:
        self._call(self._api.cuGraphExecDestroy, graph)

    def is_capturing(self, stream: int) -> bool:
        return bool(self._call(self._api.cuStreamIsCapturing, stream) != self._not_capturing)

    def create_event(self, timed: bool) -> Handle:
        flags = self._api.CUevent_flags
        return self._call(
            self._api.cuEventCreate,
            flags.CU_EVENT_DEFAULT if timed else flags.CU_EVENT_DISABLE_TIMING,
        )

    def destroy_event(self, event: Handle) -> None:
        self._call(self._api.cuEventDestroy, event)

    def record(self, event: Handle, stream: int) -> None:
        self._call(self._api.cuEventRecord, event, stream)

    def stream_wait(self, stream: int, event: Handle) -> None:
        self._call(self._api.cuStreamWaitEvent, stream, event, 0)

    def host_wait(self, event: Handle) -> None:
        self._call(self._api.cuEventSynchronize, event)

    def has_happened(self, event: Handle) -> bool:
        (status,) = self._api.cuEventQuery(event)
        if status == self._api.CUresult.CUDA_ERROR_NOT_READY:
            return False
        self.host_wait(event)  # returns at once, or raises the error that the query met
        return True

    def elapsed_seconds(self, start: Handle, end: Handle) -> float:
        return float(self._call(self._api.cuEventElapsedTime, start, end)) / 1000
