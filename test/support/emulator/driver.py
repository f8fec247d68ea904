"""The emulator as a GPU driver, so that weights, workspace and arguments come from the runtime."""

import ctypes
from contextlib import nullcontext
from unittest import mock

import numpy as np
from support.emulator import code_object
from support.emulator.memory import Region
from support.emulator.scheduler import Scheduler
from support.persistent import phases_in

from rocfuse.runtime import dlpack
from rocfuse.runtime.format.tasks import Argument
from rocfuse.runtime.gpu.driver import Driver, kernel_calls
from rocfuse.runtime.gpu.tables import LoadedTable
from rocfuse.tools.commands.tensors import values_of

_ALIGNMENT = 256
_PLENTY = 2**40
_RESIDENT = 3


def _regions_of(call, sizes):
    """A launch may read its own buffers, and write its outputs and its scratch."""
    launch, writable = call.launch, (*call.launch.outputs, *call.launch.scratch)
    return [
        Region(name, address, sizes[name], name in writable, name in launch.scratch)
        for name, address in zip(launch.args, code_object.argument_values(call))
        if isinstance(name, str)
    ]


def _regions_of_phases(call, sizes):
    """A persistent launch may use its table, and whatever one of its phases may."""
    loaded, arguments = call.owner, code_object.argument_values(call)
    start, counters = loaded.memory.address, arguments[Argument.COUNTERS]
    regions = [
        Region("the table", start, counters - start),
        Region("the counters", counters, start + loaded.memory.size - counters, True),
    ]
    for launch, own in phases_in(loaded.table, arguments):
        for name, address in zip(launch.args, own):
            if isinstance(name, str):
                is_written = name in (*launch.outputs, *launch.scratch)
                regions.append(Region(name, address, sizes[name], *[is_written] * 3))
    return regions


def launch_on(binary, launch, arrays, groups=None):
    """One launch, or some of its workgroups, on arrays that are given by name and not copied."""
    addresses = {name: array.ctypes.data for name, array in arrays.items()}
    [call] = kernel_calls({launch.kernel: code_object.load(binary)}, [launch], addresses)
    Scheduler(call, _regions_of(call, {name: x.nbytes for name, x in arrays.items()})).run(groups)


class EmulatedGpu(Driver):
    """Each call is done when it returns, so streams and events have nothing to do."""

    name, compute_units, device = "tinygrad's emulator", 1, (dlpack.ROCM, 0)
    dlpack_default_stream, has_cooperative_graphs = 0, True

    def __init__(self, arch):
        self.arch, self._allocations, self._sizes = arch, {}, {}
        self.launches, self.executed = [], set()

    def run(self, program, inputs):
        """`program.run` on this GPU, where the Program stays loaded. `inputs` are by name."""
        plan = program.planner.at(values_of(program, inputs))
        self._sizes = {name: buffer.type.bytes for name, buffer in plan.manifest.buffers.items()}
        with mock.patch("rocfuse.runtime.program.open_driver", return_value=self):
            return program.run(inputs, device="hip")

    def launch(self, call, stream):
        is_persistent = isinstance(call.owner, LoadedTable)
        regions = (_regions_of_phases if is_persistent else _regions_of)(call, self._sizes)
        scheduler = Scheduler(call, regions)
        scheduler.run(resident=_RESIDENT if is_persistent else 1)
        self.launches.append(call.launch)
        self.executed |= scheduler.executed()

    def allocate(self, size):
        array = np.full(size + _ALIGNMENT, 0xFF, np.uint8)
        address = array.ctypes.data + -array.ctypes.data % _ALIGNMENT
        self._allocations[address] = array
        return address

    def free(self, address):
        del self._allocations[address]

    def allocate_mapped(self, size):
        return (self.allocate(size),) * 2

    free_mapped = free

    def copy(self, target, source, size, stream):
        ctypes.memmove(target, source, size)

    def upload(self, address, host_address, size, stream):
        ctypes.memmove(address, host_address, size)

    def download(self, host_address, address, size, stream):
        ctypes.memmove(host_address, address, size)

    def load_module(self, image):
        return code_object.load(image)

    def function(self, module, name, dynamic_lds_bytes):
        return {module.name: module}[name]

    def create_graph(self, calls):
        return tuple(calls)

    def launch_graph(self, graph, stream):
        for call in graph:
            self.launch(call, stream)

    def current(self):
        return nullcontext()

    def free_bytes(self):
        return _PLENTY

    def resident_workgroups(self, function, threads, dynamic_lds_bytes):
        return _PLENTY

    def is_capturing(self, stream):
        return False

    def has_happened(self, event):
        return True

    def elapsed_seconds(self, start, end):
        raise NotImplementedError("the emulator does not model time")

    def _nothing(self, *arguments, **keywords):
        pass

    synchronize = unload_module = destroy_graph = _nothing
    create_event = destroy_event = record = stream_wait = host_wait = _nothing
