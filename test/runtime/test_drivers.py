"""The two drivers against their makers' bindings, as far as that goes without a GPU."""

import ctypes
import dataclasses
import inspect
import sys
from types import SimpleNamespace

import pytest
from support import programs

from rocfuse import Error
from rocfuse.runtime.gpu.devices import open_driver
from rocfuse.runtime.gpu.driver import Driver, OutOfMemory, kernel_calls
from rocfuse.runtime.gpu.hip import HipDriver


@pytest.fixture(scope="module")
def hip():
    hip = pytest.importorskip("rocm.bindings.hip")
    try:
        _, count = hip.hipGetDeviceCount()
    except RuntimeError as problem:
        pytest.skip(f"needs libamdhip64 (see docs/internals/testing.md): {problem}")
    if count:
        pytest.skip("passes made-up handles, so it needs a machine without an AMD GPU")
    return hip


class PretendingHip:
    """Makes each call in the real library, and then reports success with made-up results."""

    def __init__(self, hip):
        self._hip, self.log, self.failures = hip, [], {}
        self._results = {
            "hipGetDeviceCount": 2,
            "hipGetDevice": 1,
            "hipMalloc": 0x1000,
            "hipHostMalloc": 0x4000,
            "hipHostGetDevicePointer": 0x4000,
            "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor": 2,
            "hipGraphAddKernelNode": hip.hipGraphNode.fromObj(0x2000),
            "hipStreamIsCapturing": hip.hipStreamCaptureStatus.hipStreamCaptureStatusActive,
        }

    def __getattr__(self, name):
        real = getattr(self._hip, name)
        if isinstance(real, type) or not callable(real):
            return real

        def call(*arguments):
            try:
                status, *results = real(*arguments)
            except ValueError as unset_result:
                assert "not a valid hipStreamCaptureStatus" in str(unset_result)
                status, *results = (*self._hip.hipGetLastError(), None)
            assert isinstance(status, self._hip.hipError_t)
            self.log.append((name, [self._snapshot(argument) for argument in arguments]))
            if name in self._results:
                results[0] = self._results[name]
            if name == "hipGetDeviceProperties":
                assert isinstance(results[0].gcnArchName, str | bytes)
                assert isinstance(
                    results[0].multiProcessorCount + results[0].cooperativeLaunch, int
                )
                results = [
                    SimpleNamespace(
                        name=b"MI300X\0\0",
                        gcnArchName="gfx942:sramecc+:xnack-",
                        multiProcessorCount=304,
                        cooperativeLaunch=1,
                    )
                ]
            return self.failures.get(name, self._hip.hipError_t.hipSuccess), *results

        call.__name__ = name
        return call

    @staticmethod
    def _snapshot(argument):
        return list(argument) if isinstance(argument, ctypes.Array) else argument

    def arguments(self, name):
        return [arguments for called, arguments in self.log if called == name]


def kernel_call(hip):
    launch = programs.scaling_manifest(shape=(16, 16)).launches[2]
    functions = {launch.kernel: hip.ihipModuleSymbol_t.fromObj(0x3000)}
    launches = [dataclasses.replace(launch, args=("t", -5, "y"))]
    return kernel_calls(functions, launches, {"t": 0x1000, "y": 0x2000})[0]


def test_hip_without_a_gpu(hip):
    with pytest.raises(Error, match=r'no AMD GPU \(hipErrorNoDevice\); the device "sim"'):
        programs.scaling().run([programs.random(0)])


def test_libamdhip64_accepts_every_call(hip):
    driver = HipDriver(PretendingHip(hip), None)
    assert (driver.name, driver.arch, driver.device) == ("MI300X", "gfx942", (10, 1))
    event, module = hip.ihipEvent_t.fromObj(0x4000), hip.ihipModule_t.fromObj(0x5000)
    graph, call, stream = hip.hipGraphExec.fromObj(0x6000), kernel_call(hip), 0x7F0000007000
    arguments = {
        "address": 0x7F0000001000,
        "host_address": 0x7F0000002000,
        "target": 0x7F0000003000,
        "source": 0x7F0000004000,
        "size": 1 << 33,
        "stream": stream,
        "image": b"\x7fELF",
        "module": module,
        "name": "kernel",
        "function": call.function,
        "threads": 256,
        "dynamic_lds_bytes": 65536,
        "call": call,
        "calls": [call, call],
        "graph": graph,
        "timed": False,
        "event": event,
        "start": event,
        "end": event,
    }
    for name in sorted(Driver.__abstractmethods__ - {"current"}):
        method, made = getattr(driver, name), len(driver._api.log)
        method(*(arguments[parameter] for parameter in inspect.signature(method).parameters))
        assert len(driver._api.log) > made, name


def test_hip_graph_nodes_form_a_chain(hip):
    api, call = PretendingHip(hip), kernel_call(hip)
    HipDriver(api, 0).create_graph([call, call])
    first, second = api.arguments("hipGraphAddKernelNode")
    assert (first[1:3], second[1:3]) == ([None, 0], [[0x2000], 1])
    node = second[3]
    assert (node.gridDim.x, node.gridDim.y, node.blockDim.x, node.blockDim.z) == (4, 1, 256, 1)
    assert (int(node.func), node.sharedMemBytes, int(node.extra)) == (0x3000, 65536, 0)
    pointers = (ctypes.c_void_p * 3).from_address(int(node.kernelParams))
    assert [ctypes.c_int32.from_address(p).value for p in pointers] == [0x1000, -5, 0x2000]


def test_hip_launches_cooperatively_and_says_how_many_workgroups_fit(hip):
    api, call = PretendingHip(hip), kernel_call(hip)
    driver = HipDriver(api, 0)
    assert (driver.compute_units, driver.resident_workgroups(call.function, 256, 0)) == (304, 608)
    call.launch = dataclasses.replace(call.launch, cooperative=True)
    api._results["hipStreamIsCapturing"] = hip.hipStreamCaptureStatus.hipStreamCaptureStatusNone
    driver.launch(call, 0)
    [arguments] = api.arguments("hipModuleLaunchCooperativeKernel")
    assert arguments[1:] == [4, 1, 1, 256, 1, 1, 65536, 0, call.parameters]
    assert not api.arguments("hipModuleLaunchKernel")


def test_hip_errors_and_the_callers_device(hip):
    api = PretendingHip(hip)
    driver = HipDriver(api, 0)
    api.failures["hipMalloc"] = hip.hipError_t.hipErrorOutOfMemory
    api.failures["hipEventQuery"] = hip.hipError_t.hipErrorNotReady
    with pytest.raises(OutOfMemory, match="hipMalloc failed with hipErrorOut"), driver.current():
        driver.allocate(1)
    assert api.arguments("hipSetDevice") == [[0], [1]]
    assert not driver.has_happened(None)
    assert len(api.arguments("hipGetLastError")) == 2
    driver._api = hip
    with pytest.raises(Error, match="hipStreamIsCapturing failed with hip"):
        driver.is_capturing(0)


@pytest.mark.parametrize(
    "name, bindings, first_call, library",
    [
        ("hip", "rocm.bindings.hip", "hipRuntimeGetVersion", "libamdhip64"),
        ("cuda", "cuda.bindings.driver", "cuInit", "libcuda"),
    ],
)
def test_missing_bindings_and_libraries(monkeypatch, name, bindings, first_call, library):
    def fail_to_load(*arguments):
        raise RuntimeError("failed to dlopen")

    monkeypatch.setitem(sys.modules, bindings, None)
    with pytest.raises(Error, match=rf"""pip install 'rocfuse\[{name}\]'; the device "sim" """):
        open_driver(name)
    monkeypatch.setitem(sys.modules, bindings, type("Bindings", (), {first_call: fail_to_load}))
    with pytest.raises(Error, match=f'{library}, cannot be loaded.*the device "sim"'):
        open_driver(name)


def test_the_reason_for_a_missing_hip_library_is_plain_text(monkeypatch):
    def fail_to_load():
        raise RuntimeError("failed to dlopen 'b'libamdhip64.so'': b'libamdhip64.so: no such file'")

    bindings = type("Bindings", (), {"hipRuntimeGetVersion": fail_to_load})
    monkeypatch.setitem(sys.modules, "rocm.bindings.hip", bindings)
    with pytest.raises(Error, match=r"cannot be loaded \(libamdhip64.so: no such file\): install"):
        open_driver("hip")


def test_the_real_cuda_bindings_give_a_gpu_or_a_reason():
    pytest.importorskip("cuda.bindings.driver")
    try:
        assert open_driver("cuda").arch.startswith("sm_")
    except Error as problem:
        assert "libcuda, cannot be loaded" in str(problem) or "no NVIDIA GPU" in str(problem)
