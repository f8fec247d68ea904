"""The GPU executor on CPU tensors, with a driver that simulates each kernel at its addresses."""

import ctypes

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from support.fake_driver import FakeDriver  # noqa: E402
from support.torch_models import assert_same, simulated  # noqa: E402

import rocfuse.pytorch  # noqa: E402
from rocfuse.checking.simulator.kernel import SimulatedKernel  # noqa: E402
from rocfuse.pytorch import executors, pieces  # noqa: E402
from rocfuse.runtime.format.manifest import ALIGNMENT  # noqa: E402

EACH_WAY = pytest.mark.parametrize("dynamic", [False, True])


class SimulatingDriver(FakeDriver):
    """It learns from `plan` how far each pointer reaches, and all else from the call."""

    plan, stream = None, 0

    def __init__(self):
        super().__init__()
        self.pointers, self._kernels = [], {}

    def _decode(self, call):
        _, values = super()._decode(call)
        return self.plan, call.function, call.launch, values

    def execute(self, kernels, stream):
        for plan, name, launch, values in kernels:
            self.pointers.append(dict(zip(launch.args, values)))
            args = [
                _array_at(value, plan.buffers[arg].type) if isinstance(arg, str) else value
                for arg, value in zip(launch.args, values)
            ]
            if (text := plan.kernels[name].target_ir) not in self._kernels:
                self._kernels[text] = SimulatedKernel(text)
            self._kernels[text].launch(
                launch.grid,
                launch.block,
                args,
                [n for n, arg in enumerate(launch.args) if arg in launch.outputs],
                dynamic_lds_bytes=launch.dynamic_lds_bytes,
                scratch=[n for n, arg in enumerate(launch.args) if arg in launch.scratch],
            )


def _array_at(address, type):
    assert address % ALIGNMENT == 0 and (address or not type.bytes)
    memory = (ctypes.c_char * type.bytes).from_address(address) if type.bytes else bytearray()
    return np.frombuffer(memory, type.dtype.numpy).reshape(type.shape)


@pytest.fixture
def driver(monkeypatch, log):
    driver = SimulatingDriver()

    class Executor(executors.OnGpu):
        def run(self, tensors, addresses, values):
            driver.plan = self._plan_at(values).manifest
            super().run(tensors, addresses, values)

    monkeypatch.setattr(executors, "driver_for", lambda _: driver)
    monkeypatch.setattr(executors, "_current_stream", lambda _: driver.stream)
    monkeypatch.setattr(pieces, "Simulated", lambda program: Executor(program, torch.device("cpu")))
    yield driver
    assert (driver.faults, log.warnings) == ([], "")


@pytest.mark.slow
@EACH_WAY
def test_each_size_has_its_own_grids_and_workspace(dynamic, driver, log):
    compiled = simulated(lambda x: x.exp().sin(), dynamic, fusion="none")
    for size in (100, 5000, 100):
        assert_same(y := compiled(x := torch.randn(size)), x.exp().sin())
        first, second = driver.pointers[-2:]
        assert (first["input0"], second["output0"]) == (x.data_ptr(), y.data_ptr())
    assert log.pieces == (1 if dynamic else 2)


@EACH_WAY
def test_strided_misaligned_and_empty_tensors(dynamic, driver):
    def function(x, y):
        return x * y, torch.cat([x[3:], y])

    compiled = simulated(function, dynamic)
    for rows, start in ((3, 0), (3, 1)):
        x, y = torch.randn(7, rows).T, torch.randn(rows, 12)[:, start : start + 7]
        assert_same(compiled(x, y), function(x, y))


@pytest.mark.slow
def test_a_result_that_is_empty_at_one_size(driver, log):
    compiled = simulated(lambda x, n: x[n:].exp(), dynamic=True)
    for start in (2, 6, 3):
        assert_same(compiled(x := torch.randn(6), start), x[start:].exp())


@pytest.mark.slow
@EACH_WAY
def test_a_split_sum_on_two_streams_and_in_a_capture(dynamic, driver):
    compiled = simulated(lambda a, b: (a @ b).relu(), dynamic)
    a, b = torch.randn(16, 4096) / 64, torch.randn(4096, 16)
    flags = []
    for driver.stream in (0, 5, 0):
        assert_same(compiled(a, b), (a @ b).relu(), rtol=1e-4, atol=1e-4)
        [name] = driver.plan.types("flags")
        flags.append(driver.pointers[-1][name])
    assert flags[0] == flags[2] != flags[1]
    driver.captures[0] = []
    compiled(a, b)
    [(_, _, launch, values)] = driver.captures.pop(0)
    assert dict(zip(launch.args, values))[name] not in flags


@EACH_WAY
def test_frozen_weights_follow_an_update(dynamic, driver):
    model = torch.nn.Linear(8, 6).requires_grad_(False)
    compiled = simulated(model, dynamic, freeze=True)
    for rows in (5, 9 if dynamic else 5):
        assert_same(compiled(x := torch.randn(rows, 8)), model(x))
        model.weight.mul_(2)
    assert driver.calls["upload"] == 2 * len(driver.plan.types("weight")) > 0


def test_the_same_addresses_at_two_sizes_replay_two_graphs(driver, monkeypatch):
    x, y = torch.randn(64), torch.empty(64)
    monkeypatch.setattr(pieces, "_allocator", lambda like, *_: lambda: y[: like.shape[0]])
    compiled = simulated(torch.exp, dynamic=True)
    for size in (10, 40) * 3:
        y.zero_()
        assert_same(compiled(x[:size].detach()), x[:size].exp())
        assert not y[size:].any()
    assert (driver.calls["create_graph"], driver.calls["launch_graph"]) == (2, 4)


def test_a_bad_index_is_raised_by_the_next_call_or_by_a_wait(driver):
    compiled, table = simulated(torch.nn.functional.embedding), torch.randn(3, 4)
    good, bad = torch.tensor([2, 0]), torch.tensor([0, -1])
    for call in (lambda: compiled(good, table), rocfuse.pytorch.wait):
        compiled(bad, table)
        with pytest.raises(rocfuse.Error, match="embedding_0: error: index -1 "):
            call()
        assert_same(compiled(good, table), table[good])
    assert driver.calls["synchronize"] == 3  # only to raise, and for the wait itself
