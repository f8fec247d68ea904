"""The GPU of a C process: the real HIP library over the stub, held to what Python does.

Python first makes a run on the simulator. Each launch from C must then have the same kernel, grid
and scalars, and the same bytes in every buffer that it reads. Its results are the simulator's.
"""

import ctypes
import os
import threading
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from support.exports import Channel, Remote, Tensor

from rocfuse.checking.simulator import program as simulated
from rocfuse.checking.simulator.kernel import SimulatedKernel
from rocfuse.support.errors import Error

_PACKET = np.dtype(
    {"names": ["block", "threads", "arguments"], "formats": ["3u2", "3u4", "u8"]}
    | {"offsets": [4, 12, 40]}
)
_LEAKS_OF_OTHERS = "leak:libamdhip64\nleak:libamd_comgr\nleak:libLLVM\nleak:hsa_stub\n"


@dataclass
class Launch:
    kernel: SimulatedKernel
    shape: tuple
    before: list
    """For each argument: an integer, or its bytes and a mask of those that the kernel may read."""
    after: dict
    in_place: list
    """The outputs that are state, and so may be inputs too."""


@dataclass
class Run:
    launches: list
    outputs: list | None
    error: Error | None = None


def recorded(program, inputs, falls_back=False, **options):
    """A run on the simulator."""
    launches, launch, stage = [], SimulatedKernel.launch, simulated._Machine.launch

    def watched(kernel, grid, block, args, outputs, written, *, scratch, resident, **rest):
        def contents(number, array):
            is_kept = number not in outputs or number in rest["in_part"]
            is_read = is_kept if written[number] is None else written[number]
            mask = np.repeat(is_read, array.nbytes // max(np.size(is_read), 1))
            return np.frombuffer(array.tobytes(), np.uint8), mask

        before = [x if isinstance(x, int) else contents(n, x) for n, x in enumerate(args)]
        options = {"scratch": scratch, "resident": resident, **rest}
        counters = launch(kernel, grid, block, args, outputs, written, **options)
        after = {number: args[number].tobytes() for number in (*outputs, *scratch)}
        launches.append(Launch(kernel, (grid, block, resident), before, after, rest["in_part"]))
        return counters

    def fallback(machine, plan, *rest):
        stage(machine, program.planner.fallback(plan), *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SimulatedKernel, "launch", watched)
        if falls_back:
            patch.setattr(simulated._Machine, "launch", fallback)
        try:
            return Run(launches, program.run(inputs, "sim", **options))
        except Error as error:
            return Run(launches, None, error)


class ExportedGpu:
    def __init__(self, stub, folder, isa="gfx942:xnack-", compute_units=304):
        prefix = Path(os.environ["ROCFUSE_TEST_HIP"])
        (reader, their_writer), (their_reader, writer) = os.pipe(), os.pipe()
        self.pipes = their_reader, their_writer
        (suppressions := folder / "leaks.txt").write_text(_LEAKS_OF_OTHERS)
        self.environment = {
            "ROCM_PATH": str(prefix),
            "LD_PRELOAD": f"{prefix / 'lib' / 'libstdc++.so.6'} {stub}",
            "LSAN_OPTIONS": f"suppressions={suppressions}:print_suppressions=0",
            "REMOTE_GPU": f"{their_reader} {their_writer} {isa} {compute_units}",
        }
        self.expected, self.problems = deque(), []
        self._thread = threading.Thread(target=self._serve, args=(reader, writer), daemon=True)
        self._thread.start()

    def close(self):
        """Call this once the process has ended."""
        for pipe in self.pipes:
            os.close(pipe)
        self._thread.join()
        assert not self.problems and not self.expected

    def _serve(self, *pipes):
        with os.fdopen(pipes[0], "rb") as reader, os.fdopen(pipes[1], "wb") as writer:
            memory = Channel(reader, writer)
            for line in reader:
                name, packet, is_cooperative = line.decode().split()
                try:
                    self._run(memory, name, int(packet), is_cooperative == "1")
                except Exception as problem:
                    self.problems.append((name, problem))
                memory.send("done")

    def _run(self, memory, name, address, is_cooperative):
        launch = self.expected.popleft()
        [(block, threads, start)] = np.frombuffer(memory.peek(address, _PACKET.itemsize), _PACKET)
        assert name == launch.kernel.name
        assert (tuple(threads // block), tuple(block), is_cooperative) == launch.shape
        fields = [
            (f"x{n}", ctypes.c_int32 if isinstance(x, int) and is_narrow else ctypes.c_int64)
            for n, x in enumerate(launch.before)
            for is_narrow in [launch.kernel.parameters[n].dtype.itemsize == 4]
        ]
        layout = type("Arguments", (ctypes.Structure,), {"_fields_": fields})
        arguments = layout.from_buffer_copy(memory.peek(int(start), ctypes.sizeof(layout)))
        values, spans = [getattr(arguments, field) for field, _ in fields], {}
        for number, (value, wanted) in enumerate(zip(values, launch.before)):
            if isinstance(wanted, int):
                assert value == wanted, f"scalar {number}"
            elif (data := wanted[0]).size:
                found = np.frombuffer(memory.peek(value, data.size), np.uint8)
                assert value % 16 == 0
                assert (found == data)[wanted[1]].all(), f"buffer {number} starts {found[:8]}"
                spans[number] = value, value + data.size
        for (a, one), (b, other) in combinations(spans.items(), 2):
            is_shared = one[0] < other[1] and other[0] < one[1]
            is_shared &= not (one == other and b in launch.in_place)
            assert not is_shared or launch.after.keys().isdisjoint((a, b)), f"{a} overlaps {b}"
        for number, data in launch.after.items():
            memory.poke(values[number], data)


class HipProcess(Remote):
    def __init__(self, folder, gpu):
        super().__init__(folder, gpu.environment, pass_fds=gpu.pipes)
        self.gpu = gpu

    def open_hip(self):
        """As an application that is linked to HIP has."""
        path = Path(self.gpu.environment["ROCM_PATH"], "lib", "libamdhip64.so")
        assert self.call("dlopen", self.store(bytes(path) + b"\0"), os.RTLD_NOW | os.RTLD_GLOBAL)

    def on_gpu(self, array):
        """The stub's memory is the host's."""
        address = self.made_by("hipMalloc", max(array.nbytes, 1))
        self.poke(address, array.tobytes())
        return Tensor.like(array, address, "DEVICE")

    def repeats(self, run, session, inputs, outputs=None, stream=0):
        """Make the run in C, and return its outputs."""
        self.gpu.expected += run.launches
        return self.run(session, inputs, len(run.outputs) if outputs is None else outputs, stream)

    def assert_gave(self, run, outputs):
        assert not self.gpu.problems and not self.gpu.expected
        for ours, theirs in zip(map(self.contents, outputs), run.outputs, strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert ours.tobytes() == theirs.tobytes()


@contextmanager
def hip_process(stub, folder, **card):
    gpu = ExportedGpu(stub, folder, **card)
    with HipProcess(folder, gpu) as process:
        yield process
    gpu.close()
