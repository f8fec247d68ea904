"""Repeated runs on the same tensors: what they skip, and what they must still notice."""

import weakref

import numpy as np
import pytest
from support import programs
from support.fake_driver import FakeTensor, consume
from support.programs import assert_scaled, random

from rocfuse import Error
from rocfuse.runtime.gpu.launcher import MAX_GRAPHS


def tensors(gpu, count):
    return [FakeTensor(gpu, random(seed)) for seed in range(count)]


def fill(gpu, tensor, array, stream):
    with gpu.current():
        gpu.upload(tensor.address, array.ctypes.data, array.nbytes, stream)


def warm(program, x, y, z):
    bound = program.bind_tensors([x], [y, z])
    for _ in range(3):
        bound.launch()
    return bound


def test_a_bound_launch_is_one_graph_on_what_the_inputs_hold(gpu):
    x, y, z = tensors(gpu, 3)
    bound = warm(programs.scaling(), x, y, z)
    gpu.calls.clear()
    for seed in range(5):
        fill(gpu, x, random(seed), stream=0)
        bound.launch()
        assert_scaled(random(seed), [consume(gpu, y), consume(gpu, z)])
    assert gpu.calls == dict.fromkeys(("upload", "launch_graph", "record"), 5)
    assert x.streams == [0]


def test_bound_launches_and_other_runs_take_turns_across_streams(gpu):
    program, (x, y, z, other) = programs.scaling(), tensors(gpu, 4)
    bound = warm(program, x, y, z)
    for stream in (7, 8, 0, 7):
        bound.launch(stream)
        results = program.run([other], stream=9)
        assert_scaled(random(3), [array.numpy() for array in results])
        assert_scaled(random(0), [consume(gpu, y), consume(gpu, z)])
        gpu.finish()


def test_tensors_are_checked_when_they_are_bound(gpu):
    program, (x, y) = programs.scaling(), tensors(gpu, 2)
    with pytest.raises(Error, match="output 'y' overlaps input 'x'"):
        program.bind_tensors([x], [x, y])
    with pytest.raises(Error, match="outputs must be a dict by name or a list, not NoneType"):
        program.bind_tensors([x], None)


def test_queued_tensors_outlive_their_binding(gpu):
    program, (x, y, z) = programs.scaling(), tensors(gpu, 3)
    warm(program, x, y, z)
    watched = weakref.ref(x)
    del x
    assert watched() is not None
    gpu.finish()
    program.run([random(0)])
    assert watched() is None


def test_a_binding_survives_closing_and_the_loss_of_its_graph(gpu):
    program, (x, y, z, *others) = programs.scaling(), tensors(gpu, MAX_GRAPHS + 4)
    bound = warm(program, x, y, z)

    def crowd_out():
        for other in others:
            program.run([other], outputs=[y, z])

    for seed, upset in enumerate([crowd_out, program.close]):
        upset()
        assert not gpu.live["graph"]
        fill(gpu, x, random(seed), stream=0)
        for _ in range(3):
            bound.launch()
            assert_scaled(random(seed), [consume(gpu, y), consume(gpu, z)])


def test_a_bound_launch_can_be_captured(gpu):
    x, y, z = tensors(gpu, 3)
    bound = warm(programs.scaling(), x, y, z)
    captured = gpu.captures[7] = []
    bound.launch(7)
    gpu.captures.clear()
    fill(gpu, x, random(5), stream=0)
    gpu.execute(captured, stream=0)
    assert_scaled(random(5), [consume(gpu, y), consume(gpu, z)])


def test_host_arrays_are_read_at_each_launch(gpu):
    x, y, z = (random(seed) for seed in range(3))
    bound = programs.scaling().bind_tensors({"x": x}, [y, z])
    for seed in range(4):
        x[...] = random(seed)
        bound.launch()
        assert_scaled(x, [y, z])


@pytest.fixture
def torch_on_gpu(gpu, monkeypatch):
    """Makes PyTorch tensors whose memory is the fake GPU's, and counts their DLPack exports."""
    torch = pytest.importorskip("torch")
    exported, fakes = [], {}

    def export(tensor, stream=None):
        exported.append(stream)
        return fakes[id(tensor)].__dlpack__(stream)

    def make(array):
        tensor = torch.from_numpy(array)
        fakes[id(tensor)] = FakeTensor(gpu, array)
        return tensor, fakes[id(tensor)]

    for name, member in {
        "is_cuda": True,
        "get_device": lambda _: 0,
        "data_ptr": lambda tensor: fakes[id(tensor)].address,
        "__dlpack__": export,
    }.items():
        monkeypatch.setattr(torch.Tensor, name, member)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 7, raising=False)
    return make, exported


def test_known_pytorch_tensors_skip_dlpack_only_while_nothing_has_changed(gpu, torch_on_gpu):
    make, exported = torch_on_gpu
    program, ((x, fake), (y, in_y), (z, in_z)) = (
        programs.scaling(),
        map(make, map(random, (0, 1, 2))),
    )

    def exports(stream=7):
        exported.clear()
        program.run([x], outputs=[y, z], stream=stream)
        return len(exported)

    assert [exports() for _ in range(4)] == [3, 0, 0, 0]
    assert exports(stream=8) == exports(stream=8) == 3  # PyTorch must order the two streams
    fake.address = FakeTensor(gpu, random(5)).address
    assert exports() == 3
    assert_scaled(random(5), [consume(gpu, in_y, 7), consume(gpu, in_z, 7)])
    for change in (lambda: x.as_strided_((3, 5), (1, 3)), lambda: x.resize_(15)):
        change()
        assert exports() == 3
    x.data = x.data.int()
    assert exports() == 3
    gpu.owns_all_memory = lambda: False
    assert exports() == 3


def test_known_pytorch_tensors_get_results_of_their_own(gpu, torch_on_gpu):
    make, exported = torch_on_gpu
    program, (x, fake), results = programs.scaling(), make(random(0)), []
    for seed in range(6):
        fill(gpu, fake, random(seed), stream=7)
        results = [*results[-1:], program.run([x], stream=7)]
        for age, result in enumerate(reversed(results)):
            assert_scaled(random(seed - age), [consume(gpu, array, 7) for array in result])
    assert exported == [7]


def test_bound_memory_outlives_its_place_in_a_pytorch_tensor(gpu, torch_on_gpu):
    make, _ = torch_on_gpu
    arrays = [random(seed) for seed in range(3)]
    x, y, z = (make(array)[0] for array in arrays)
    bound, memory = programs.scaling().bind_tensors([x], [y, z]), weakref.ref(arrays.pop())
    z.data = z.data.clone()  # as moving a module does to its buffers
    assert memory() is not None
    del bound
    assert memory() is None


def test_an_overlap_is_found_whichever_tensor_comes_first(gpu):
    program, (x, y, z) = programs.scaling(), tensors(gpu, 3)
    y.address = x.address + 48
    with pytest.raises(Error, match="output 'y' overlaps input 'x'"):
        program.run([x], outputs=[y, z])
    x.address, y.address = y.address, x.address
    with pytest.raises(Error, match="output 'y' overlaps input 'x'"):
        program.run([x], outputs=[y, z])
    assert np.array_equal(consume(gpu, z), random(2))
