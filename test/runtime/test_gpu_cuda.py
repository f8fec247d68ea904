"""The runtime on a real NVIDIA GPU, alone and beside torch."""

import gc
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from shutil import which

import numpy as np
import pytest
from support import programs
from support.programs import assert_scaled, random

from rocfuse import Error
from rocfuse.runtime import timing
from rocfuse.runtime.gpu.devices import open_driver
from rocfuse.runtime.program import Program
from rocfuse.types.datatypes import DType, TensorType

SHAPE = (511, 1023)
DELAY_CYCLES = 50_000_000


@pytest.fixture(scope="module", autouse=True)
def driver():
    try:
        return open_driver("cuda")
    except Error as problem:
        pytest.skip(f"needs an NVIDIA GPU: {problem}")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a torch that was built with CUDA")
    return torch


@pytest.fixture
def program():
    with programs.scaling("sm_80", SHAPE) as program:
        yield program


def variant(arch="sm_80", workspace_bytes=1024, **kernel_fields):
    manifest = programs.scaling_manifest(arch)
    kernels = {name: replace(kernel, **kernel_fields) for name, kernel in manifest.kernels.items()}
    manifest = replace(manifest, kernels=kernels, workspace_bytes=workspace_bytes)
    return Program(manifest, programs.weights(), programs.LITERALS)


def on_gpu(torch, seed):
    return torch.from_numpy(random(seed, SHAPE)).cuda()


def check(seed, tensors):
    assert_scaled(random(seed, SHAPE), [tensor.cpu().numpy() for tensor in tensors])


def test_numpy_from_several_threads(program):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: program.run([random(seed, SHAPE)]), range(12)))
    for seed, result in enumerate(results):
        assert_scaled(random(seed, SHAPE), result)


def test_repeated_and_bound_runs_follow_changes_to_their_tensors(program, torch):
    x, y, z = (on_gpu(torch, seed) for seed in range(3))
    bound = program.bind_tensors([x], [y, z])
    for seed in range(8):
        x.copy_(on_gpu(torch, seed))
        bound.launch() if seed % 2 else program.run([x], outputs=[y, z])
        check(seed, [y, z])
    x.as_strided_(SHAPE, (1, SHAPE[0]))
    with pytest.raises(Error, match="input 'x' is not contiguous"):
        program.run([x], outputs=[y, z])


def test_the_callers_context_is_restored(program):
    api = pytest.importorskip("cuda.bindings.driver")

    def context_after_a_run():
        program.run([random(0, SHAPE)])
        return int(api.cuCtxGetCurrent()[1])

    with ThreadPoolExecutor(1) as fresh_thread:
        assert fresh_thread.submit(context_after_a_run).result() == 0


def test_a_cubin_for_this_gpu_is_preferred(driver, tmp_path):
    if not which("ptxas"):
        pytest.skip("needs ptxas on the PATH")
    (tmp_path / "k.ptx").write_bytes(programs.PTX)
    subprocess.run(["ptxas", "-arch", driver.arch, "k.ptx", "-o", "k"], cwd=tmp_path, check=True)
    program = variant(driver.arch, cubin=(tmp_path / "k").read_bytes(), binary=b"not PTX")
    assert_scaled(random(0), program.run([random(0)]))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"workspace_bytes": 1 << 40}, r"1024.00 GiB needed, [\d.]+ GiB free"),
        ({"arch": "sm_990"}, "compiled for sm_990, but GPU"),
        ({"binary": programs.PTX.replace(b"mul.rn", b"lum.rn")}, "cannot load kernel 'multiply'"),
    ],
)
def test_a_refusal_leaves_the_gpu_usable(changes, message):
    with pytest.raises(Error, match=message):
        variant(**changes).run([random(0)])
    assert_scaled(random(0), variant().run([random(0)]))


def test_timing(program):
    timings = timing.measure(program, [random(0, SHAPE)])
    assert len(timings.launch_seconds) == 3
    assert min(timings.total_seconds, *timings.launch_seconds) > 0
    assert_scaled(random(1, SHAPE), program.run([random(1, SHAPE)]))


def test_torch_tensors_outlive_later_runs_and_the_program(torch, program):
    x = on_gpu(torch, 0)
    kept = []
    for seed in range(4):
        x.copy_(on_gpu(torch, seed))
        kept.append([torch.from_dlpack(result) for result in program.run([x])])
    program.close()
    gc.collect()
    for seed, tensors in enumerate(kept):
        check(seed, tensors)


def test_a_replay_reads_new_contents(torch, program):
    x, y, z = (on_gpu(torch, 9) for _ in range(3))
    for seed in range(4):
        x.copy_(on_gpu(torch, seed))
        check(seed, program.run([x], outputs=[y, z]))


@pytest.mark.parametrize("shape", [(), (0, 3), (7, 9)])
@pytest.mark.parametrize(
    "dtype, name", [(DType.BF16, "bfloat16"), (DType.I1, "bool"), (DType.I64, "int64")]
)
def test_element_types(torch, dtype, name, shape):
    x = (torch.rand(shape) * 3).floor().to(getattr(torch, name))
    program = programs.copying(TensorType(shape, dtype), "sm_80")
    y = torch.from_dlpack(program.run([x.cuda()])[0])
    assert (y.is_cuda, y.dtype) == (True, x.dtype)
    assert torch.equal(y.cpu(), x)
    assert torch.equal(program.run([x.pin_memory()], outputs=[torch.empty_like(x)])[0], x)


def test_a_side_stream_is_ordered_but_does_not_block(torch, program):
    side, x = torch.cuda.Stream(), on_gpu(torch, 0)
    for _ in range(3):
        program.run([x], stream=side)
    fresh = on_gpu(torch, 1)
    torch.cuda._sleep(10 * DELAY_CYCLES)
    x.copy_(fresh)
    results = program.run([x], stream=side)
    assert not side.query()
    check(1, map(torch.from_dlpack, results))


def test_runs_and_slow_readers_on_many_streams(torch, program):
    streams = [torch.cuda.Stream() for _ in range(3)] + [torch.cuda.default_stream()]
    inputs = [on_gpu(torch, seed) for seed in range(16)]
    torch.cuda.synchronize()
    copies = []
    for seed in range(16):
        with torch.cuda.stream(streams[seed % 4]):
            results = program.run([inputs.pop(0)], stream=streams[seed % 4])
        with torch.cuda.stream(streams[seed // 4]):
            torch.cuda._sleep(DELAY_CYCLES)
            copies.append([torch.from_dlpack(result).clone() for result in results])
    torch.cuda.synchronize()
    for seed, tensors in enumerate(copies):
        check(seed, tensors)


def test_capture_in_a_torch_graph(torch, program):
    x, y, z = (on_gpu(torch, 9) for _ in range(3))
    program.run([x], outputs=[y, z])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(Error, match="needs inputs and outputs= on the GPU"):
            program.run([x], stream=torch.cuda.current_stream())
        program.run([-x], outputs=[y, z], stream=torch.cuda.current_stream())
    for seed in range(2):
        x.copy_(-on_gpu(torch, seed))
        graph.replay()
        check(seed, [y, z])


def test_unusable_torch_tensors(torch, program):
    x = on_gpu(torch, 0)
    with pytest.raises(Error, match="not contiguous"):
        program.run([x.T.contiguous().T])
    with pytest.raises(Error, match="not aligned"):
        program.run([torch.empty(x.numel() + 1, device="cuda")[1:].view(SHAPE)])
    with pytest.raises(Error, match="output 'z' overlaps input 'x'"):
        program.run([x], outputs=[x.clone(), x])


def test_torch_parameters_as_weights(torch):
    w = torch.nn.Parameter(torch.from_numpy(programs.weights()["w"]))
    unbound = Program(programs.scaling_manifest("sm_80"), None, programs.LITERALS)
    assert_scaled(random(0), unbound.bind({"w": w}).run([random(0)]))
    with pytest.raises(Error, match="weight 'w' is on CUDA device 0, expected host memory"):
        unbound.bind({"w": w.cuda()})


def test_memory_is_given_back(driver):
    def free_bytes():
        with driver.current():
            return driver.free_bytes()

    program = variant(workspace_bytes=1 << 30)
    np.testing.assert_array_equal(program.run([np.zeros((3, 5), np.float32)])[0], 0)
    loaded = free_bytes()
    del program
    assert free_bytes() >= loaded + (1 << 30)
