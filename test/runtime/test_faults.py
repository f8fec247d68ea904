"""When the bad data that a GPU records is raised, and what looking for it costs."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support.fake_driver import FakeDriver, FakeTensor
from support.onnx_models import model_of, node

import rocfuse
from rocfuse import Error, Program

X, GOOD, BAD = np.float32([10, 20, 30]), np.int64([2, 0]), np.int64([0, 3])
WAITS = ("synchronize", "host_wait", "download", "upload")


class Gathering(FakeDriver):
    """Its one kernel is a gather, whose record reaches the host only when the GPU is waited for."""

    def __init__(self):
        super().__init__()
        self.unseen = []

    def execute(self, kernels, stream):
        for _, (x, indices, y, word) in kernels:
            views = self.access(stream, [(x, X.nbytes), (indices, BAD.nbytes)], [(y, 8)])
            places = views[1].view(np.int64)
            views[2].view(np.float32)[:] = views[0].view(np.float32).take(places, mode="clip")
            self.unseen += [(word, n) for n in places.tolist() if n >= X.size]

    def catch_up(self):
        while self.unseen:
            word, value = self.unseen.pop()
            ctypes.c_int64.from_address(word).value = value

    def _note(self, name, allowed_in_capture=False):
        super()._note(name, allowed_in_capture)
        if name in WAITS:
            self.catch_up()


@pytest.fixture
def fake_driver():
    return Gathering()


@pytest.fixture(scope="module")
def manifest():
    model = model_of([node("Gather", "x i")], {"x": X, "i": GOOD})
    return rocfuse.compile(model, "gfx942").manifest


@pytest.fixture
def program(manifest, gpu):
    return Program(manifest, None, {})


def raises():
    return pytest.raises(Error, match="Gather:y: error: index 3 is out of range for an axis of 3")


def test_a_run_that_waits_raises_and_a_good_one_waits_no_more_for_that(program, gpu):
    for _ in range(2):  # launched, and then replayed
        with raises():
            program.run([X, BAD])
    gpu.calls.clear()
    assert program.run([X, GOOD])[0].tolist() == [30, 10]
    assert [gpu.calls[name] for name in (*WAITS, "launch", "launch_graph")] == [0, 0, 1, 2, 0, 1]


def test_a_bound_launch_raises_what_an_earlier_one_met(program, gpu):
    x, bad, y = (FakeTensor(gpu, array) for array in (X, BAD, X[:2]))
    bound = program.bind_tensors([x, bad], [y])
    for _ in range(3):
        bound.launch()
    gpu.catch_up()
    with raises():
        bound.launch()
    assert not gpu.unseen, "nothing more was launched"


@pytest.mark.parametrize("call", ["numpy", "wait", "close", "a run that waits", "any later run"])
def test_a_queued_run_is_reported_once_and_its_results_stay_refused(call, program, gpu):
    x, good, bad = (FakeTensor(gpu, array) for array in (X, GOOD, BAD))
    [y] = program.run([x, bad])
    program.run([x, good])
    assert gpu.unseen, "nothing has waited"
    calls = {
        "numpy": y.numpy,
        "wait": program.wait,
        "close": program.close,
        "a run that waits": lambda: program.run([X, GOOD]),
        "any later run": lambda: gpu.catch_up() or program.run([x, good]),
    }
    with raises():
        calls[call]()
    with raises():
        y.numpy()
    assert program.run([x, good])[0].numpy().tolist() == [30, 10]
    program.close()
    assert not gpu.mapped


def test_a_result_that_was_seen_to_be_good_stays_good(program, gpu):
    [y] = program.run([FakeTensor(gpu, X), FakeTensor(gpu, GOOD)])
    program.wait()
    with raises():
        program.run([X, BAD])
    assert y.numpy().tolist() == [30, 10]


def test_a_run_raises_even_if_another_thread_saw_its_fault_first(program, gpu, monkeypatch):
    [earlier] = program.run([FakeTensor(gpu, X), FakeTensor(gpu, GOOD)])
    download = gpu.download

    def after_another_thread(*arguments):
        with ThreadPoolExecutor() as pool, raises():
            pool.submit(earlier.numpy).result()
        download(*arguments)

    monkeypatch.setattr(gpu, "download", after_another_thread)
    with raises():
        program.run([X, BAD])


def test_a_capture_leaves_it_for_later(program, gpu):
    x, bad, y = (FakeTensor(gpu, array) for array in (X, BAD, X[:2]))
    program.run([x, bad], outputs=[y])
    gpu.catch_up()
    gpu.captures[0] = []
    program.run([x, bad], outputs=[y])
    graph = gpu.captures.pop(0)
    for _ in range(2):
        with raises():
            program.wait()
        gpu.execute(graph, 0)
    with raises():
        program.close()


def test_one_that_nothing_is_left_to_raise_is_logged(manifest, gpu, caplog):
    program = Program(manifest, None, {})
    program.run([FakeTensor(gpu, X), FakeTensor(gpu, BAD)])
    gpu.catch_up()
    del program
    gc.collect()
    assert "Gather:y: error: index 3 " in caplog.text
    assert not gpu.mapped


def test_the_checks_must_match_their_words(manifest):
    [(name, checks)] = manifest.checks.items()
    for wrong in (None, {name: checks * 2}, {name: checks, "other": checks}):
        with pytest.raises(Error, match="one i64 for each of its checks"):
            Program(replace(manifest, checks=wrong), None, {})
