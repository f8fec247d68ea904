"""What test_real_hip.py runs. Each public function gets a process, and so a GPU, of its own."""

import ctypes
import gc
import importlib
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from rocm.bindings import hip
from support.onnx_models import model_of, node
from support.recurrences import layer
from support.stored_models import RELEASE, SAMPLES
from support.stub_gpu import HipTensor, StubGpu, checked

import rocfuse
from rocfuse.runtime.gpu import hip_library
from rocfuse.runtime.timing import measure
from rocfuse.tools.diagnosis import findings
from rocfuse.tools.main import main

MODES = hip.hipStreamCaptureMode


def _gpu(isa="gfx942:sramecc+:xnack-", compute_units=304, can_cooperate=True):
    return StubGpu(os.environ["HSA_STUB"], isa, compute_units, can_cooperate)


def _lstm(gpu, hidden=256, **options):
    """The Program, an input, and what the simulator makes of that."""
    model, inputs = layer(steps=2, hidden=hidden, outputs="y")
    program = rocfuse.compile(model, gpu.arch, **options)
    assert any(launch.cooperative for launch in program.manifest.launches)
    return program, inputs["x"], program.run(inputs, "sim")[0]


def _dense():
    [[x]] = SAMPLES["gemm-mfma"].inputs()
    program = rocfuse.load(RELEASE / "gemm-mfma.rocfuse")
    return program, x, program.run([x], "sim")[0]


def _assert_runs(program, x, expected):
    """Launch by launch, as the graph is made, and as that is replayed."""
    for _ in range(2):
        assert_array_equal(program.run([x])[0], expected)
        program.run([np.zeros_like(x)])


def _ran_cooperatively(gpu):
    return any(is_cooperative for _, is_cooperative in gpu.dispatches)


def _stream():
    return int(checked(hip.hipStreamCreateWithFlags(hip.hipStreamNonBlocking)))


@contextmanager
def _capturing(stream, mode=MODES.hipStreamCaptureModeGlobal):
    """Gives a function that replays the graph and waits, for use after the block."""

    def replay():
        checked(hip.hipGraphLaunch(checked(hip.hipGraphInstantiateWithFlags(graph, 0)), stream))
        checked(hip.hipStreamSynchronize(stream))

    checked(hip.hipStreamBeginCapture(stream, mode))
    try:
        yield replay
    finally:
        graph = checked(hip.hipStreamEndCapture(stream))


def _load_second_copy():
    """As PyTorch's wheel does when it is imported."""
    libraries = Path(os.environ["ROCM_PATH"], "lib")
    (folder := Path("torch", "lib").absolute()).mkdir(parents=True)
    for library in libraries.iterdir():
        if "amdhip64" not in library.name:
            (folder / library.name).symlink_to(library)
    copy = shutil.copy(libraries / "libamdhip64.so", folder)
    Path("bundling.py").write_text(f"import ctypes\nhip = ctypes.CDLL({copy!r})")
    sys.path.append(str(Path.cwd()))
    return importlib.import_module("bundling").hip


def _tensor_of(library, array):
    address = ctypes.c_void_p()
    assert library.hipMalloc(ctypes.byref(address), ctypes.c_size_t(array.nbytes)) == 0
    return HipTensor(array, address.value)


def released_programs_run():
    gpu = _gpu()
    for name in ("gemm-mfma", "dynamic", "cooperative"):
        program = rocfuse.load(RELEASE / f"{name}.rocfuse", SAMPLES[name].parameters())
        for [x] in SAMPLES[name].inputs():
            _assert_runs(program, x, program.run([x], "sim")[0])
    assert _ran_cooperatively(gpu)


def an_lstm_runs_with_no_cooperative_launch():
    gpu = _gpu("gfx1201", 64, can_cooperate=False)
    program, x, expected = _lstm(gpu)
    program.save("lstm.rocfuse")
    _assert_runs(rocfuse.load("lstm.rocfuse"), x, expected)
    with pytest.raises(rocfuse.Error, match="can hold 0"):
        _lstm(gpu, recurrence="fused")[0].run([x])


def an_lstm_runs_for_as_many_steps_as_its_data_says():
    """With no cooperative launches, the stage after the read-back takes its fallback."""
    gpu = _gpu(can_cooperate=False)
    model, inputs = layer(steps=3, hidden=256, outputs="y")
    model.graph.node[0].input[0] = "start"
    model.graph.node.insert(0, node("Slice", "x zero count", "start", name="steps"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([0]), "zero"))
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("count", onnx.TensorProto.INT64, [1])
    )
    program = rocfuse.compile(model, gpu.arch, symbols={"steps": (1, 2, 3)})
    assert program.manifest.fallback is not None
    for count in 2, 3, 3, 3, 1:
        feeds = inputs | {"count": np.int64([count])}
        assert_array_equal(program.run(feeds)[0], program.run(feeds, "sim")[0], strict=True)
    with pytest.raises(rocfuse.Error, match="is 0, but symbol 'steps' must be from 1 to 3"):
        program.run(inputs | {"count": np.int64([0])})


def an_lstm_runs_on_part_of_a_gpu():
    gpu = _gpu(compute_units=2)
    _assert_runs(*_lstm(gpu))
    assert not _ran_cooperatively(gpu)


def an_lstm_runs_where_hip_undercounts_occupancy():
    gpu = _gpu("gfx1101", 60)
    program, x, expected = _lstm(gpu, hidden=768)
    assert_array_equal(program.run([x])[0], expected)
    assert not _ran_cooperatively(gpu)


def a_captured_lstm_is_replayed():
    gpu, stream = _gpu(), _stream()
    program, x, expected = _lstm(gpu)
    source, result = HipTensor(np.zeros_like(x)), HipTensor(np.zeros_like(expected))
    program.run([source], stream=stream, outputs=[result])
    with _capturing(stream) as replay:
        program.run([source], stream=stream, outputs=[result])
    checked(hip.hipDeviceSynchronize())
    assert _ran_cooperatively(gpu)
    source.contents[...] = x
    replay()
    assert_array_equal(result.contents, expected)
    assert_array_equal(program.run([x])[0], expected)


def a_launch_that_a_capture_drops_is_an_error():
    gpu, stream = _gpu(), _stream()
    program, x, expected = _lstm(gpu, recurrence="fused")
    source, result = HipTensor(x), HipTensor(expected)
    program.run([source], stream=stream, outputs=[result])
    with _capturing(stream), pytest.raises(rocfuse.Error, match="cannot capture a cooperative"):
        program.run([source], stream=stream, outputs=[result])
    assert_array_equal(program.run([x])[0], expected)


def collecting_a_program_ends_no_capture():
    gpu, stream = _gpu(), _stream()
    program, x, expected = _dense()
    source, result = HipTensor(x), HipTensor(expected)
    program.run([source], stream=stream, outputs=[result])
    for mode in MODES:
        other, before = _dense()[0], gpu.vram_bytes
        kept = [other.run([source]) for _ in range(2)], [other.run([x]) for _ in range(2)]
        assert gpu.vram_bytes > before
        with _capturing(stream, mode) as replay:
            del other, kept
            gc.collect()
            program.run([source], stream=stream, outputs=[result])
        assert gpu.vram_bytes == before
        result.contents[...] = 0
        replay()
        assert_array_equal(result.contents, expected)


def another_thread_can_load_and_close_during_a_capture():
    _, stream = _gpu(), _stream()
    program, x, expected = _dense()

    def use():
        with program:
            return program.run([x], stream=_stream())[0]

    with ThreadPoolExecutor(1) as other_thread, _capturing(stream):
        assert_array_equal(other_thread.submit(use).result(), expected)


def closing_waits_for_queued_runs():
    gpu, stream = _gpu(), _stream()
    program, x, expected = _dense()
    source, result = HipTensor(x), HipTensor(np.zeros_like(expected))
    driver = program._session(None, None, 0).driver
    gpu.delay = 0.5
    for count, wait in enumerate((driver.synchronize, program.close)):
        program.run([source], stream=stream, outputs=[result])
        assert len(gpu.dispatches) == count
        wait()
        assert len(gpu.dispatches) == count + 1
    assert_array_equal(result.contents, expected)


def a_bad_index_is_raised_by_launches_replays_and_captures():
    gpu, stream = _gpu(), _stream()
    x, good, bad = np.float32([10, 20, 30]), np.int64([2, -3]), np.int64([0, 3])
    model = model_of([node("Gather", "x i")], {"x": x, "i": good})
    program = rocfuse.compile(model, gpu.arch)
    raises = partial(pytest.raises, rocfuse.Error, match="Gather:y: error: index 3 ")
    for _ in range(2):
        with raises():
            program.run([x, bad])
        assert_array_equal(program.run([x, good])[0], [30, 10])
    inputs, result = [HipTensor(x), HipTensor(bad)], HipTensor(x[:2])
    gpu.delay = 0.1
    [queued] = program.run(inputs, stream=stream)
    with raises():
        queued.numpy()
    with _capturing(stream) as replay:
        program.run(inputs, stream=stream, outputs=[result])
    for wait in (program.wait, program.close):
        program.wait()
        replay()
        with raises():
            wait()


def the_copy_of_hip_that_is_loaded_is_used():
    _gpu()
    library, stream = _load_second_copy(), ctypes.c_void_p()
    assert library.hipStreamCreateWithFlags(ctypes.byref(stream), 1) == 0
    program, x, expected = _dense()
    source, result = _tensor_of(library, x), _tensor_of(library, np.zeros_like(expected))
    program.run([source], stream=stream.value, outputs=[result])
    assert library.hipStreamSynchronize(stream) == 0
    assert_array_equal(result.contents, expected)
    assert hip_library.loaded_copies() == (library._name,)


def tensors_of_a_copy_that_came_later_are_refused():
    _gpu()
    program, x, expected = _dense()
    program.run([x])
    foreign = _tensor_of(_load_second_copy(), x)
    with pytest.raises(rocfuse.Error, match="input 'x' belongs to another copy of the HIP"):
        program.run([foreign])
    assert_array_equal(program.run([HipTensor(x)])[0].numpy(), expected)


def graphs_can_be_turned_off():
    _gpu()
    os.environ["ROCFUSE_GRAPHS"] = "0"
    hip.hipGraphCreate = hip.hipGraphLaunch = None
    program, x, expected = _dense()
    _assert_runs(program, x, expected)
    assert measure(program, [x], samples=1).total_seconds > 0


def the_commands_find_the_gpu_and_the_version():
    _gpu()
    rows = {finding.part: finding for finding in findings()}
    assert rows["HIP runtime"].state == rows["trial on AMD"].state == "ok"
    assert rows["HIP runtime"].detail.startswith("HIP {}.{} in ".format(*hip_library.LEAST_VERSION))
    assert main(["run", str(RELEASE / "gemm-mfma.rocfuse"), "--random"]) == 0


if __name__ == "__main__":
    globals()[sys.argv[1]]()
