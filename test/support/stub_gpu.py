"""AMD's real HIP library on test/hip/hsa_stub.cpp, with the kernels run on the simulator.

HIP looks at its GPU once, so a process can have only one of these.
"""

import ctypes
import os
import time
import traceback

import numpy as np
from rocm.bindings import hip

from rocfuse.checking.simulator.kernel import SimulatedKernel
from rocfuse.runtime import dlpack
from rocfuse.runtime.gpu.launcher import Launcher
from rocfuse.types.datatypes import TensorType


class _Packet(ctypes.Structure):
    """The start of `hsa_kernel_dispatch_packet_t`."""

    _fields_ = (
        ("header", ctypes.c_uint32),
        ("block", ctypes.c_uint16 * 3),
        ("threads", ctypes.c_uint32 * 3),
        ("segment_bytes", ctypes.c_uint32 * 2),
        ("kernel", ctypes.c_uint64),
        ("arguments", ctypes.c_void_p),
    )


_RunKernel = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(_Packet), ctypes.c_bool)


def checked(result):
    """The value that a function of the bindings gives, if it has one."""
    status, *values = result
    assert status == hip.hipError_t.hipSuccess, status.name
    return values[0] if values else None


class StubGpu:
    def __init__(self, library, isa, compute_units, can_cooperate):
        self.arch = isa.partition(":")[0]
        self.dispatches = []
        """For each kernel that has run: its name, and whether its queue was the cooperative one."""
        self.delay = 0.0
        """Seconds for which each kernel is held back."""
        self._launches = {}
        self._callback = _RunKernel(self._run_or_exit)
        self._stub = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        self._stub.stub_vram_bytes.restype = ctypes.c_size_t
        self._stub.stub_install(isa.encode(), compute_units, can_cooperate, self._callback)
        self._watch_launchers()

    @property
    def vram_bytes(self):
        return self._stub.stub_vram_bytes()

    def _watch_launchers(self):
        """A packet has only addresses, and the simulator needs each buffer's size and role."""
        make_calls = Launcher.calls

        def calls(launcher, addresses, placement=None):
            manifest = placement.plan.manifest if placement else launcher._manifest
            for call in (made := make_calls(launcher, addresses, placement)):
                known = self._launches.setdefault(call.launch.kernel, {})
                pointers = (ctypes.c_void_p * len(call.launch.args)).from_address(call.parameters)
                known[tuple(ctypes.c_int64.from_address(x).value for x in pointers)] = (
                    call.launch,
                    manifest,
                )
            return made

        Launcher.calls = calls

    def _run_or_exit(self, name, packet, is_cooperative):
        try:
            time.sleep(self.delay)
            self._run(name.decode(), packet.contents, is_cooperative)
        except BaseException:  # nothing could catch it above the device's thread
            traceback.print_exc()
            os._exit(70)

    def _run(self, name, packet, is_cooperative):
        known = self._launches[name]
        launch, manifest = next(reversed(known.values()))
        kernel = SimulatedKernel(manifest.kernels[name].target_ir)
        values = _arguments(packet, launch, kernel)
        launch, manifest = known[values]
        grid = tuple(threads // block for threads, block in zip(packet.threads, packet.block))
        assert (grid, tuple(packet.block)) == (launch.grid, launch.block)
        assert is_cooperative == launch.cooperative
        arguments, written = list(values), [None] * len(values)
        for number, (arg, parameter) in enumerate(zip(launch.args, kernel.parameters)):
            if isinstance(arg, str):
                tensor = manifest.buffers[arg].type
                memory = (ctypes.c_byte * tensor.bytes).from_address(values[number])
                arguments[number] = np.frombuffer(memory, tensor.dtype.numpy)
                if arg in launch.scratch and not parameter.is_pointer:
                    written[number] = np.ones(tensor.bytes // parameter.dtype.itemsize, bool)
        outputs, scratch = (
            [number for number, arg in enumerate(launch.args) if arg in names]
            for names in (launch.outputs, launch.scratch)
        )
        lds = launch.dynamic_lds_bytes
        kernel.launch(
            grid,
            launch.block,
            arguments,
            outputs,
            written,
            lds,
            scratch=scratch,
            resident=is_cooperative,
        )
        self.dispatches.append((name, is_cooperative))


def _arguments(packet, launch, kernel):
    """As HIP has laid them out: each is aligned to its size."""
    kinds = [
        ctypes.c_int32 if isinstance(arg, int) and x.dtype.itemsize == 4 else ctypes.c_int64
        for arg, x in zip(launch.args, kernel.parameters)
    ]
    fields = [(f"argument{number}", kind) for number, kind in enumerate(kinds)]
    block = type("Arguments", (ctypes.Structure,), {"_fields_": fields})
    return tuple(getattr(block.from_address(packet.arguments), name) for name, _ in fields)


class HipTensor:
    """Another library's tensor. `address` is for memory that the bindings did not allocate."""

    def __init__(self, array, address=None):
        self._type = TensorType.of(array)
        self._address = address or int(checked(hip.hipMalloc(array.nbytes)))
        # The stub's memory is the host's, so a test can look without making HIP wait.
        memory = (ctypes.c_byte * array.nbytes).from_address(self._address)
        self.contents = np.frombuffer(memory, array.dtype).reshape(array.shape)
        self.contents[...] = array

    def __dlpack_device__(self):
        return dlpack.ROCM, 0

    def __dlpack__(self, stream=None):
        return dlpack.export(self, self._address, self._type, (dlpack.ROCM, 0), versioned=False)
