"""A GPU in host memory. It runs work at once, and fails if streams would have let it race."""

import ctypes
import threading
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from rocfuse.runtime import dlpack
from rocfuse.runtime.gpu.driver import Driver, OutOfMemory
from rocfuse.types.datatypes import TensorType


@dataclass
class Allocation:
    data: np.ndarray
    size: int
    written: np.ndarray
    """For each byte, the number of the last operation to write it."""
    readers: list


class FakeDriver(Driver):
    """Operations are numbered, and a set of them is a bit mask."""

    name = "Fake GPU"
    compute_units = 64
    dlpack_default_stream = 0
    has_cooperative_graphs = False
    most_resident = 64

    def __init__(self, arch="gfx942", capacity=1 << 20, number=0):
        self.arch, self.capacity, self.device = arch, capacity, (dlpack.ROCM, number)
        self.calls = Counter()
        self.allocations, self.images, self.lds_limits = {}, [], {}
        self.mapped = {}
        self.live = Counter()
        self.captures = {}
        """By stream: the calls that have been captured."""
        self.faults = []
        """Misuse is listed here, since an exception raised in a finalizer would be lost."""
        self._operations = 0
        self._finished = 0
        self._queued = defaultdict(int)
        self._seconds = 0.0
        self._thread = threading.local()

    def _note(self, name, allowed_in_capture=False):
        self.calls[name] += 1
        if not getattr(self._thread, "is_current", False):
            self.faults.append(f"{name} outside current()")
        if self.captures and not allowed_in_capture:
            self.faults.append(f"{name} during a capture")

    def access(self, stream, reads=(), writes=()):
        """One operation on spans (address, size); gives a byte array for each."""
        before = self._queued[stream] | self._finished | 1
        self._operations += 1
        self._queued[stream] = before | 1 << self._operations
        views = []
        for index, (address, size) in enumerate((*reads, *writes)):
            base = max(start for start in self.allocations if start <= address)
            allocation, first = self.allocations[base], address - base
            span = slice(first, first + size)
            assert span.stop <= allocation.size, "out of bounds, or freed"
            earlier = set(allocation.written[span].tolist())
            if index < len(reads):
                allocation.readers.append((span, self._operations))
            else:
                earlier |= {
                    n for s, n in allocation.readers if s.start < span.stop and first < s.stop
                }
                allocation.written[span] = self._operations
            if any(not before >> n & 1 for n in earlier):
                self.faults.append(f"race on stream {stream}")
            views.append(allocation.data[span])
        return views

    def finish(self):
        self._finished = (2 << self._operations) - 1

    @contextmanager
    def current(self):
        callers, self._thread.is_current = getattr(self._thread, "is_current", False), True
        try:
            yield
        finally:
            self._thread.is_current = callers

    def synchronize(self):
        self._note("synchronize")
        self.finish()

    def free_bytes(self):
        return self.capacity - sum(allocation.size for allocation in self.allocations.values())

    def allocate(self, size):
        self._note("allocate")
        assert size > 0
        if size > self.free_bytes():
            raise OutOfMemory("out of memory")
        data = np.full(size + 256, 0xAB, np.uint8)
        data = data[-data.ctypes.data % 256 :]
        self.allocations[data.ctypes.data] = Allocation(data, size, np.zeros(size, int), [])
        return data.ctypes.data

    def free(self, address):
        self._note("free")
        self.access(object(), writes=[(address, self.allocations[address].size)])
        del self.allocations[address]

    def allocate_mapped(self, size):
        self._note("allocate_mapped")
        data = np.full(size, 0xAB, np.uint8)
        self.mapped[data.ctypes.data] = data
        return data.ctypes.data, data.ctypes.data

    def free_mapped(self, host_address):
        self._note("free_mapped")
        del self.mapped[host_address]

    def upload(self, address, host_address, size, stream):
        self._note("upload")
        (view,) = self.access(stream, writes=[(address, size)])
        ctypes.memmove(view.ctypes.data, host_address, size)
        self._finished |= self._queued[stream]

    def download(self, host_address, address, size, stream):
        self._note("download")
        (view,) = self.access(stream, reads=[(address, size)])
        ctypes.memmove(host_address, view.ctypes.data, size)
        self._finished |= self._queued[stream]

    def copy(self, target, source, size, stream):
        self._note("copy")
        read, written = self.access(stream, reads=[(source, size)], writes=[(target, size)])
        ctypes.memmove(written.ctypes.data, read.ctypes.data, size)

    def load_module(self, image):
        self._note("load_module")
        self.images.append(image)
        self.live["module"] += 1
        return image

    def unload_module(self, module):
        self._note("unload_module")
        self.live["module"] -= 1

    def function(self, module, name, dynamic_lds_bytes):
        self.lds_limits[name] = dynamic_lds_bytes
        return name

    def resident_workgroups(self, function, threads, dynamic_lds_bytes):
        return self.most_resident

    def launch(self, call, stream):
        self._note("launch", allowed_in_capture=True)
        if stream in self.captures:
            self.captures[stream].append(self._decode(call))
        else:
            self.execute([self._decode(call)], stream)

    def _decode(self, call):
        assert all(call.launch.grid)
        pointers = (ctypes.c_void_p * len(call.launch.args)).from_address(call.parameters)
        return call.function, [ctypes.c_int64.from_address(p).value for p in pointers]

    def execute(self, kernels, stream):
        """Runs the kernels of support.programs. A product takes 3 us, and a copy 5 us."""
        for name, (*reads, count, out) in kernels:
            size = count * 4 if name == "multiply" else count
            *sources, result = self.access(stream, [(a, size) for a in reads], [(out, size)])
            if name == "multiply":
                np.multiply(*(s.view(np.float32) for s in sources), out=result.view(np.float32))
            else:
                result[:] = sources[0]
            self._seconds += 3e-6 if name == "multiply" else 5e-6

    def create_graph(self, calls):
        self._note("create_graph")
        assert calls
        assert self.has_cooperative_graphs or not any(call.launch.cooperative for call in calls)
        self.live["graph"] += 1
        return [self._decode(call) for call in calls]

    def launch_graph(self, graph, stream):
        self._note("launch_graph")
        self.execute(graph, stream)

    def destroy_graph(self, graph):
        self._note("destroy_graph")
        self.live["graph"] -= 1
        graph.clear()

    def is_capturing(self, stream):
        return stream in self.captures

    def create_event(self, timed):
        self._note("create_event")
        self.live["event"] += 1
        return {"timed": timed}

    def destroy_event(self, event):
        self._note("destroy_event", allowed_in_capture=True)
        self.live["event"] -= 1
        event.clear()

    def record(self, event, stream):
        self._note("record")
        event.update(after=self._queued[stream], seconds=self._seconds)

    def stream_wait(self, stream, event):
        self._note("stream_wait")
        self._queued[stream] |= event["after"]

    def host_wait(self, event):
        self._note("host_wait")
        self._finished |= event["after"]

    def has_happened(self, event):
        self._note("has_happened")
        return not event["after"] & ~self._finished

    def elapsed_seconds(self, start, end):
        assert start["timed"] and end["timed"] and self.has_happened(end)
        return end["seconds"] - start["seconds"]


class FakeTensor:
    """Another library's tensor on the fake GPU, ready on every stream."""

    def __init__(self, driver, array, offset=0):
        self.driver, self.type, self.streams = driver, TensorType.of(array), []
        with driver.current():
            self.address = driver.allocate(array.nbytes + offset + 1) + offset
            driver.upload(self.address, array.ctypes.data, array.nbytes, stream=object())

    def __dlpack_device__(self):
        return self.driver.device

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return dlpack.export(self, self.address, self.type, self.driver.device, versioned=False)


def consume(driver, tensor, stream=0):
    """Queues a read of a DLPack tensor, as another library would, and gives what it will see."""
    view = dlpack.borrow(tensor, "the tensor", stream)
    assert view.device == driver.device
    (data,) = driver.access(stream, reads=[(view.pointer, tensor.type.bytes)])
    return data.view(view.dtype).reshape(view.shape).copy()
