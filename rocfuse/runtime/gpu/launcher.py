"""A Program's kernels, weights and workspace on one GPU, and the graphs that launch them."""

import math
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rocfuse.runtime.format.manifest import Launch, Manifest
from rocfuse.runtime.format.template import LaunchForm
from rocfuse.runtime.gpu.devices import check_architecture
from rocfuse.runtime.gpu.driver import DEFAULT_STREAM, Driver, Handle, KernelCall, kernel_calls
from rocfuse.runtime.gpu.faults import Faults
from rocfuse.runtime.gpu.resources import LaunchGraph, Memory, Resource
from rocfuse.runtime.gpu.tables import Tables
from rocfuse.runtime.shapes.resolving import LaunchList
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Array

MAX_GRAPHS = 32
MAX_GRAPHS_WITH_SYMBOLS = 256
_WEIGHT_ALIGNMENT = 256

Addresses = Mapping[str, int]
"""Where the inputs, outputs and carried buffers of one run are."""


class Placement(NamedTuple):
    """The plan of one run, and the addresses of a workspace and of zeroed flags that fit it."""

    plan: LaunchList
    workspace: int
    flags: int


class Borrowed(NamedTuple):
    """Weight buffers that another launcher has loaded, and what keeps them there."""

    addresses: Addresses
    owners: Sequence[Memory]


class Launcher:
    """Its caller makes the driver current and keeps runs apart.

    With several plans, or without `has_scratch`, it has no workspace or flags of its own, and
    needs a `Placement`.
    """

    def __init__(
        self,
        driver: Driver,
        manifest: Manifest,
        weights: Iterable[tuple[str, Array]],
        has_scratch: bool = True,
        borrowed: Borrowed | None = None,
    ) -> None:
        check_architecture(driver, manifest.arch)
        self._driver, self._manifest = driver, manifest
        self._has_scratch = has_scratch and not manifest.has_several_plans
        self._interface = [n for role in ("input", "output", "state") for n in manifest.types(role)]
        self._graphs: dict[Hashable, LaunchGraph | None] = {}
        """Graphs by plan and addresses, the most recent last. None marks a key seen only once."""
        self._most_graphs = MAX_GRAPHS if manifest.template is None else MAX_GRAPHS_WITH_SYMBOLS

        self._rooms: dict[tuple[str, int, int], int] = {}

        self._borrowed, self._is_lent = borrowed or Borrowed({}, ()), False
        offsets, size = _layout(manifest, self._has_scratch, self._borrowed.addresses)
        self._memory = Memory(driver, size, "the weights and the workspace")
        self._addresses = {name: self._memory.address + at for name, at in offsets.items()}
        self._addresses |= self._borrowed.addresses
        self._modules: dict[bytes, Resource] = {}
        self._tables = Tables(driver, manifest.persistent) if manifest.persistent else None
        self._own_plan = LaunchList.of(manifest)
        self.faults: Faults | None = None
        try:
            if manifest.checks:
                self.faults = Faults(driver, manifest)
                self._addresses |= self.faults.addresses
            self._functions = self._load_kernels()
            if not manifest.has_several_plans:
                self._require_room(manifest.launches)
            for name, array in weights:
                self._memory.upload(array, DEFAULT_STREAM, offsets[name])
            self.clear_flags(DEFAULT_STREAM)
        except BaseException:
            self.close()  # a traceback would keep the memory for as long as it is kept itself
            raise

    def close(self) -> None:
        """Memory that has been lent is freed when the last launcher that uses it has gone."""
        memory = None if self._is_lent else self._memory
        owned = memory, self.faults, self._tables
        for resource in (*self._graphs.values(), *self._modules.values(), *owned):
            if resource is not None:
                resource.release()
        self._borrowed = Borrowed({}, ())

    def lend(self, names: Mapping[str, str]) -> Borrowed:
        """`names` has this launcher's name for each of the borrower's buffers."""
        self._is_lent = True
        addresses = {name: self._addresses[own] for name, own in names.items()}
        return Borrowed(addresses, (self._memory, *self._borrowed.owners))

    def address_of(self, weight: str) -> int:
        return self._addresses[weight]

    def report_faults(self) -> None:
        """Raises a DataError if a kernel has met bad data since the last one was raised."""
        if self.faults is not None:
            self.faults.report()

    def clear_flags(self, stream: int) -> None:
        for name, type in self._manifest.types("flags").items() if self._has_scratch else ():
            offset = self._addresses[name] - self._memory.address
            self._memory.upload(np.zeros(type.bytes, np.uint8), stream, offset)
        if self._tables is not None:
            self._tables.clear_counters(stream)

    def can_launch(self, plan: LaunchList, is_capturing: bool) -> bool:
        """Whether the plan's cooperative launches are safe here, so that no fallback is needed."""
        if plan.cooperative and is_capturing and not self._driver.has_cooperative_graphs:
            return False
        return all(math.prod(launch.grid) <= self._room_for(launch) for launch in plan.cooperative)

    def calls(self, addresses: Addresses, placement: Placement | None = None) -> list[KernelCall]:
        """One call for each launch of the plan, even if a run joins them."""
        plan, buffers = self._located(addresses, placement)
        return kernel_calls(self._functions, plan.launches, buffers)

    def joined_calls(
        self, addresses: Addresses, stream: int, placement: Placement | None = None
    ) -> list[KernelCall]:
        """The calls of a run, in which a persistent kernel takes the place of many launches."""
        if self._tables is None:
            return self.calls(addresses, placement)
        plan, buffers = self._located(addresses, placement)
        steps = self._tables.steps(plan, placement, buffers, stream)
        launches = [x if isinstance(x, Launch) else x.launch(buffers) for x in steps]
        calls = kernel_calls(self._functions, launches, buffers)
        for call, step in zip(calls, steps):
            call.owner = step
        return calls

    def _located(
        self, addresses: Addresses, placement: Placement | None
    ) -> tuple[LaunchList, Addresses]:
        buffers = {**addresses, **self._addresses}
        if placement is None:
            return self._own_plan, buffers
        plan, workspace, flags = placement
        buffers |= {name: workspace + offset for name, offset in plan.offsets.items()}
        self._require_room(plan.cooperative)
        return plan, buffers | dict.fromkeys(plan.flags, flags)

    def launch_each(
        self, addresses: Addresses, stream: int, placement: Placement | None = None
    ) -> None:
        for call in self.joined_calls(addresses, stream, placement):
            try:
                self._driver.launch(call, stream)
            except Error as problem:
                raise Error(f"cannot launch kernel {call.launch.kernel!r}: {problem}") from None

    def graph_key(self, addresses: Addresses, placement: Placement | None) -> Hashable:
        """A frozen set remembers its hash, so a key that is kept is found in constant time."""
        given = self._interface if placement is None else placement.plan.given
        return frozenset([(placement, *[addresses[name] for name in given])])

    def launch(
        self,
        addresses: Addresses,
        stream: int,
        placement: Placement | None = None,
        key: Hashable = None,
    ) -> None:
        """Replays a graph if these addresses have come before: one use does not repay making it."""
        key = key or self.graph_key(addresses, placement)
        graph = None
        if key in self._graphs:
            graph = self._graphs.pop(key) or LaunchGraph(
                self._driver, self.joined_calls(addresses, stream, placement)
            )
            graph.launch(stream)
        else:
            self.launch_each(addresses, stream, placement)
        self._graphs[key] = graph
        if len(self._graphs) > self._most_graphs:
            del self._graphs[next(iter(self._graphs))]  # a graph waits for the GPU before it goes

    def _load_kernels(self) -> dict[str, Handle]:
        driver, manifest = self._driver, self._manifest
        launches: list[Launch | LaunchForm] = [*manifest.launches, *manifest.forms()]
        lds_bytes: dict[str, int] = {}
        for x in launches:
            lds_bytes[x.kernel] = max(lds_bytes.get(x.kernel, 0), x.dynamic_lds_bytes)
        if manifest.persistent is not None:
            lds_bytes[manifest.persistent.kernel] = manifest.persistent.dynamic_lds_bytes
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

    def _room_for(self, launch: Launch) -> int:
        """How many of its workgroups fit at once. The compiler knew only a typical card."""
        threads, lds_bytes = math.prod(launch.block), launch.dynamic_lds_bytes
        if (key := (launch.kernel, threads, lds_bytes)) not in self._rooms:
            function = self._functions[launch.kernel]
            self._rooms[key] = self._driver.resident_workgroups(function, threads, lds_bytes)
        return self._rooms[key]

    def _require_room(self, launches: Iterable[Launch]) -> None:
        """A workgroup that is left waiting would hang the rest."""
        for launch in launches:
            if launch.cooperative and (needed := math.prod(launch.grid)) > self._room_for(launch):
                raise Error(
                    f"kernel {launch.kernel!r} needs {needed} workgroups on the GPU at once, but "
                    f"{self._driver.name} can hold {self._room_for(launch)} in a cooperative "
                    'launch; compile the model again, with recurrence="auto" or "per-step"'
                )


def _layout(
    manifest: Manifest, has_scratch: bool, borrowed: Container[str]
) -> tuple[dict[str, int], int]:
    """Offsets in one allocation, the weights, the flags and then the workspace, and its size."""
    offsets, end = {}, 0
    flags = manifest.types("flags") if has_scratch else {}
    weights = {name: x for name, x in manifest.types("weight").items() if name not in borrowed}
    for name, type in (weights | flags).items():
        offsets[name] = end
        end += type.bytes + -type.bytes % _WEIGHT_ALIGNMENT
    if not has_scratch:
        return offsets, end
    for name in manifest.types("workspace"):
        offsets[name] = end + manifest.buffers[name].offset
    return offsets, end + manifest.workspace_bytes
