"""A Program's kernels, weights and workspace on one GPU, and the graphs that launch them."""

from collections import ChainMap
from collections.abc import Iterable

import numpy as np

from rocfuse.datatypes import Array
from rocfuse.errors import Error
from rocfuse.runtime.gpu.devices import check_architecture
from rocfuse.runtime.gpu.driver import DEFAULT_STREAM, Driver, Handle, KernelCall
from rocfuse.runtime.gpu.resources import Graph, Memory, Resource
from rocfuse.runtime.manifest import Launch, Manifest

MAX_GRAPHS = 32
_WEIGHT_ALIGNMENT = 256

Addresses = dict[str, int]
"""Where the inputs and outputs of one run are."""


class Launcher:
    """Its caller makes the driver current and keeps runs apart."""

    def __init__(
        self, driver: Driver, manifest: Manifest, weights: Iterable[tuple[str, Array]]
    ) -> None:
        check_architecture(driver, manifest.arch)
        self._driver, self._manifest = driver, manifest
        self._launches = manifest.launches
        self._interface = (*manifest.types("input"), *manifest.types("output"))
        self._graphs: dict[tuple[int, ...], Graph | None] = {}
        """By the addresses they use, the most recent last. None: seen only once so far."""

        offsets, size = _layout(manifest)
        self._memory = Memory(driver, size, "the weights and the workspace")
        self._addresses = {name: self._memory.address + at for name, at in offsets.items()}
        self._modules: dict[bytes, Resource] = {}
        try:
            self._functions = self._load_kernels()
            for name, array in weights:
                self._memory.upload(array, DEFAULT_STREAM, offsets[name])
            self.clear_flags(DEFAULT_STREAM)
        except BaseException:
            self.close()  # a traceback would keep the memory for as long as it is kept itself
            raise

    def close(self) -> None:
        for resource in (*self._graphs.values(), *self._modules.values(), self._memory):
            if resource is not None:
                resource.release()

    def clear_flags(self, stream: int) -> None:
        for name, type in self._manifest.types("flags").items():
            offset = self._addresses[name] - self._memory.address
            self._memory.upload(np.zeros(type.bytes, np.uint8), stream, offset)

    def call(self, launch: Launch, addresses: Addresses) -> KernelCall:
        buffers = ChainMap(self._addresses, addresses)
        values = [buffers[arg] if isinstance(arg, str) else arg for arg in launch.args]
        return KernelCall(self._functions[launch.kernel], launch, values)

    def calls(self, addresses: Addresses) -> list[KernelCall]:
        return [self.call(launch, addresses) for launch in self._launches]

    def launch_each(self, addresses: Addresses, stream: int) -> None:
        for call in self.calls(addresses):
            try:
                self._driver.launch(call, stream)
            except Error as problem:
                raise Error(f"cannot launch kernel {call.launch.kernel!r}: {problem}") from None

    def launch(self, addresses: Addresses, stream: int) -> None:
        """Replays a graph if these addresses have come before: one use does not repay making it."""
        key = tuple(addresses[name] for name in self._interface)
        graph = None
        if key in self._graphs and self._launches:
            graph = self._graphs.pop(key) or Graph(self._driver, self.calls(addresses))
            graph.launch(stream)
        else:
            self.launch_each(addresses, stream)
        self._graphs[key] = graph
        if len(self._graphs) > MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]

    def _load_kernels(self) -> dict[str, Handle]:
        driver = self._driver
        lds_bytes: dict[str, int] = {}
        for launch in self._launches:
            most = max(lds_bytes.get(launch.kernel, 0), launch.dynamic_lds_bytes)
            lds_bytes[launch.kernel] = most
        functions = {}
        for name, most in lds_bytes.items():
            kernel = self._manifest.kernels[name]
            use_cubin = kernel.cubin and driver.arch == self._manifest.arch
            image = kernel.cubin if use_cubin else kernel.binary
            try:
                if image not in self._modules:
                    module = driver.load_module(image)
                    self._modules[image] = Resource(driver, module, driver.unload_module)
                functions[name] = driver.function(self._modules[image].handle, name, most)
            except Error as problem:
                raise Error(f"cannot load kernel {name!r}: {problem}") from None
        return functions


def _layout(manifest: Manifest) -> tuple[dict[str, int], int]:
    """Offsets in one allocation, the weights, the flags and then the workspace, and its size."""
    offsets, end = {}, 0
    for name, type in (manifest.types("weight") | manifest.types("flags")).items():
        offsets[name] = end
        end += type.bytes + -type.bytes % _WEIGHT_ALIGNMENT
    for name in manifest.types("workspace"):
        offsets[name] = end + manifest.buffers[name].offset
    return offsets, end + manifest.workspace_bytes
