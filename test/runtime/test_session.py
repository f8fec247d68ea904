"""The logic that both drivers share, on a fake GPU that detects races."""

import copy
import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support import programs
from support.fake_driver import FakeDriver, FakeTensor, consume
from support.programs import assert_scaled, random

from rocfuse import Error
from rocfuse.runtime import dlpack, timing
from rocfuse.runtime.gpu.launcher import MAX_GRAPHS
from rocfuse.runtime.gpu.results import MAX_UNUSABLE_BLOCKS
from rocfuse.runtime.gpu.session import MAX_PENDING_RUNS
from rocfuse.runtime.program import Program
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.seeds import SEED, SEED_TYPE


def tensors(gpu, count):
    return [FakeTensor(gpu, random(seed)) for seed in range(count)]


def test_numpy_runs_load_once_and_then_replay(gpu):
    program = programs.scaling()
    results = [program.run({"x": random(seed)}) for seed in range(4)]
    for seed, result in enumerate(results):
        assert_scaled(random(seed), result)
    counts = {k: gpu.calls[k] for k in ("load_module", "upload", "launch", "create_graph")}
    assert counts == {"load_module": 1, "upload": 1 + 4, "launch": 3, "create_graph": 1}
    assert (gpu.calls["launch_graph"], gpu.calls["allocate"]) == (3, 4)
    assert gpu.lds_limits == {"multiply": 0, "copy": 65536}


def test_strided_and_big_endian_inputs(gpu):
    x = random(0, (5, 6)).T[::-2]
    assert_scaled(x, programs.scaling().run([x]))
    assert_scaled(x, programs.scaling().run([x.astype(">f4")]))


@pytest.mark.parametrize("shape", [(), (2, 0), (2, 3)])
@pytest.mark.parametrize("dtype", DType)
def test_every_type_keeps_its_bytes(gpu, dtype, shape):
    type = TensorType(shape, dtype)
    x = np.arange(2, type.bytes + 2, dtype=np.uint8).view(dtype.numpy).reshape(shape)
    program = programs.copying(type)
    (on_gpu,) = program.run([FakeTensor(gpu, x)])
    for y in (program.run([x.copy(order="F")])[0], on_gpu.numpy()):
        assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, shape, x.tobytes())
    y, shared = consume(gpu, on_gpu), dtype.byte if dtype.is_sub_byte else dtype
    assert (y.dtype, y.shape, y.tobytes()) == (shared.numpy, shape, x.tobytes())


def test_results_survive_later_runs_and_the_program(gpu):
    program = programs.scaling()
    results = [program.run([x]) for x in tensors(gpu, 3)]
    del program
    for seed, result in enumerate(results):
        assert_scaled(random(seed), [consume(gpu, array, stream=7) for array in result])


def test_an_exported_view_keeps_its_memory(gpu):
    program, (first, second) = programs.scaling(), tensors(gpu, 2)
    view = dlpack.borrow(program.run([first])[0], "y", stream=0)
    assert dlpack.borrow(program.run([second])[0], "y", stream=0).pointer != view.pointer
    pointer = view.pointer
    program.close()
    assert pointer in gpu.allocations
    del view
    assert pointer not in gpu.allocations


def test_a_result_in_a_reference_cycle_is_reused_and_not_freed(gpu):
    program, (x,) = programs.scaling(), tensors(gpu, 1)
    cycle = program.run([x])
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert gpu.calls["free"] == 0
    assert_scaled(random(0), [array.numpy() for array in program.run([x])])


@pytest.mark.parametrize("run_on, read_on", [(0, 0), (7, 7), (7, 0)])
def test_a_loop_neither_allocates_nor_waits(gpu, run_on, read_on):
    program, (x,) = programs.scaling(), tensors(gpu, 1)
    for step in range(30):
        if step == 5:
            gpu.calls.clear()
        results = program.run([x], stream=run_on)
        assert_scaled(random(0), [consume(gpu, array, read_on) for array in results])
    assert gpu.calls["launch_graph"] == 25
    assert not gpu.calls.keys() & {"allocate", "free", "synchronize", "host_wait", "create_graph"}
    assert set(x.streams) == {run_on}


def test_the_fake_gpu_sees_a_missing_wait(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "stream_wait", lambda stream, event: None)
    program, (x,) = programs.scaling(), tensors(gpu, 1)
    program.run([x], stream=7)
    program.run([x], stream=8)
    assert set(gpu.faults) == {"race on stream 8"}
    gpu.faults.clear()


def test_runs_and_readers_on_many_streams_do_not_race(gpu):
    program, inputs = programs.scaling(), tensors(gpu, 3)
    choices = np.random.default_rng(0).choice([0, 7, 8, 9], (60, 2)).tolist()
    for step, (run_on, read_on) in enumerate(choices):
        results = program.run([inputs[step % 3]], stream=run_on)
        assert_scaled(random(step % 3), [consume(gpu, array, read_on) for array in results])
    assert len(gpu.allocations) <= 3 + 1 + 2 * (MAX_UNUSABLE_BLOCKS + 1)


def test_threads_take_turns(gpu):
    program = programs.scaling()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: program.run([random(n)], stream=7 + n % 4), range(64)))
    for seed, result in enumerate(results):
        assert_scaled(random(seed), result)
    assert gpu.calls["load_module"] == 1


def test_a_result_feeds_the_next_run(gpu):
    program = programs.copying(TensorType((3, 5), DType.F32))
    (x,) = tensors(gpu, 1)
    for step in range(40):
        (x,) = program.run([x], stream=7 + step % 2)
    np.testing.assert_array_equal(x.numpy(), random(0))
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(x)


def test_inputs_are_held_until_their_run_ends(gpu):
    program, inputs = programs.scaling(), tensors(gpu, 20)
    watched = [weakref.ref(x) for x in inputs]
    while inputs:
        program.run([inputs.pop(0)], stream=7)
    held = [reference() is not None for reference in watched]
    assert held == [False] * (20 - MAX_PENDING_RUNS) + [True] * MAX_PENDING_RUNS
    gpu.finish()
    program.run([random(0)])
    assert not any(reference() for reference in watched)


def test_results_go_into_the_callers_outputs(gpu):
    program, (x, y) = programs.scaling(), tensors(gpu, 2)
    z = np.empty((5, 3), np.float32).T
    results = program.run([x], outputs={"z": z, "y": y}, stream=7)
    assert results[0] is y and results[1] is z
    assert_scaled(random(0), [consume(gpu, y, stream=7), z])


@pytest.mark.parametrize(
    "stream", [SimpleNamespace(cuda_stream=7), SimpleNamespace(__cuda_stream__=lambda: (0, 7))]
)
def test_stream_objects(gpu, stream):
    (x,) = tensors(gpu, 1)
    programs.scaling().run([x], stream=stream)
    assert x.streams == [7]


def test_the_graph_cache_is_bounded(gpu):
    program, (y, z, *inputs) = programs.scaling(), tensors(gpu, MAX_GRAPHS + 7)
    for x in inputs:
        program.run([x], outputs=[y, z])
        program.run([x], outputs=[y, z])
    assert (gpu.calls["create_graph"], gpu.live["graph"]) == (MAX_GRAPHS + 5, MAX_GRAPHS)


def test_a_capturing_stream_gets_plain_launches(gpu):
    program, (x, y, z) = programs.scaling(), tensors(gpu, 3)
    gpu.captures[7] = []
    with pytest.raises(Error, match="run the program once before capturing"):
        program.run([x], outputs=[y, z], stream=7)
    gpu.captures.clear()
    program.run([random(9)])
    captured = gpu.captures[7] = []
    with pytest.raises(Error, match="needs inputs and outputs= on the GPU"):
        program.run([x], stream=7)
    program.run([x], outputs=[y, z], stream=7)
    gpu.captures.clear()
    gpu.execute(captured, stream=0)
    assert_scaled(random(0), [consume(gpu, y), consume(gpu, z)])


def test_everything_is_released(gpu):
    program = programs.scaling()
    for _ in range(2):
        program.run([random(0)])
        program.run([random(0)])
        assert gpu.allocations and +gpu.live
        program.close()
        assert not gpu.allocations and not +gpu.live
    program.run([random(0)])
    del program
    assert not gpu.allocations and not +gpu.live


class Transposed(FakeTensor):
    def __dlpack__(self, stream=None):
        capsule = super().__dlpack__(stream)
        raw, _ = dlpack._open(capsule)
        raw.strides = self.strides = (ctypes.c_int64 * 2)(1, 3)
        return capsule


def test_device_tensors_are_checked(gpu):
    program, (x, y) = programs.scaling(), tensors(gpu, 2)
    shifted = copy.copy(y)
    shifted.address += 48
    elsewhere, foreign = FakeDriver(number=1), FakeDriver()
    foreign.device = (dlpack.CUDA, 0)
    cases = [
        (FakeTensor(gpu, random(0, (5, 3))), None, r"input 'x' has shape \(5, 3\)"),
        (FakeTensor(gpu, np.ones((3, 5), DType.BF16.numpy)), None, "bfloat16, expected float32"),
        (FakeTensor(gpu, random(0), offset=4), None, "input 'x' is not aligned to 16 bytes"),
        (Transposed(gpu, random(0)), None, "input 'x' is not contiguous"),
        (FakeTensor(foreign, random(0)), None, "on CUDA device 0, but .* on ROCm device 0"),
        (x, [y, FakeTensor(elsewhere, random(0))], "output 'z' is on GPU 1, but others"),
        (x, [x, y], "output 'y' overlaps input 'x'"),
        (x, [y, shifted], "output 'z' overlaps output 'y'"),
    ]
    for tensor, outputs, message in cases:
        with pytest.raises(Error, match=message):
            program.run([tensor], outputs=outputs)
    with pytest.raises(Error, match="a stream must be an integer handle"):
        program.run([x], stream="default")
    with pytest.raises(Error, match="takes tensors in host memory"):
        program.run([x], device="sim")
    assert gpu.calls["launch"] == 0


def test_too_little_memory(gpu):
    gpu.capacity = 3 << 20
    message = "for the weights and the workspace: 8.00 MiB needed, 3.00 MiB free"
    with pytest.raises(Error, match=message):
        programs.scaling(shape=(1024, 1024)).run([random(0, (1024, 1024))])
    gpu.capacity = 700
    program = programs.scaling()
    with pytest.raises(Error, match="for output 'z': 60 bytes needed, 8 bytes free"):
        program.run([random(0)])
    gpu.capacity = 800
    assert_scaled(random(0), program.run([random(0)]))


def test_a_failed_load_names_the_kernel_and_frees_the_memory(gpu, monkeypatch):
    def refuse(image):
        raise Error("bad image")

    monkeypatch.setattr(gpu, "load_module", refuse)
    with pytest.raises(Error, match="cannot load kernel 'multiply': bad image") as kept:
        programs.scaling().run([random(0)])
    assert kept.tb and not gpu.allocations


@pytest.mark.parametrize(
    "arch, present, image",
    [
        ("sm_80", "sm_80", b"cubin"),
        ("sm_80", "sm_90", programs.PTX),
        ("sm_90", "sm_120", programs.PTX),
        ("sm_90", "sm_89", None),
        ("gfx942", "gfx950", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_architecture_decides_what_is_loaded(gpu, arch, present, image):
    gpu.arch, manifest = present, programs.scaling_manifest(arch)
    kernels = {name: replace(kernel, cubin=b"cubin") for name, kernel in manifest.kernels.items()}
    program = Program(replace(manifest, kernels=kernels), programs.weights(), programs.LITERALS)
    if image is None:
        with pytest.raises(Error, match=rf"for {arch}, but GPU 0 \(Fake GPU\) is {present}"):
            program.run([random(0)])
    else:
        program.run([random(0)])
        assert gpu.images == [image]


def test_timing_reads_the_device_clock(gpu, monkeypatch):
    monkeypatch.setattr(timing, "_SAMPLE_SECONDS", 1e-4)
    program = programs.scaling()
    timings = timing.measure(program, [random(0)], samples=3)
    assert timings.gpu == "Fake GPU"
    assert timings.total_seconds == pytest.approx(11e-6)
    assert timings.launch_seconds == pytest.approx((3e-6, 3e-6, 5e-6))
    assert_scaled(random(1), program.run([random(1)], stream=7))
    with pytest.raises(Error, match="timing needs a GPU"):
        timing.measure(program, [random(0)], device="sim")


def test_a_seed_is_an_input_that_may_be_on_the_gpu(gpu):
    manifest = programs.copying(SEED_TYPE).manifest
    [name] = manifest.types("input")
    buffers = programs.by_name(
        *(replace(x, name=SEED) if x.name == name else x for x in manifest.buffers.values())
    )
    launches = tuple(
        replace(x, args=tuple(SEED if arg == name else arg for arg in x.args))
        for x in manifest.launches
    )
    program = Program(replace(manifest, buffers=buffers, launches=launches), {}, {})
    assert [program.run([], seed=n)[0] for n in (5, 6, 7)] == [5, 6, 7]
    assert gpu.calls["create_graph"] == 1
    assert program.run([], seed=FakeTensor(gpu, np.array(8)))[0].numpy() == 8
