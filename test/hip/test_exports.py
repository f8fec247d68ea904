"""Exports on the real HIP library over the stub, under the sanitizers, held to Python's bits."""

import functools
import os
import re
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest
from support import control_flow, stateful
from support.exported_gpu import ExportedGpu, hip_process, recorded
from support.exports import LIBRARIES, MEMORIES, POSITIONS, REMOTE, Failure, Tensor, build
from support.onnx_models import model_of, node, normal
from support.recurrences import layer
from support.stored_models import RELEASE, SAMPLES

import rocfuse
from rocfuse.runtime.faults import DataError
from rocfuse.tools.main import main

pytestmark = pytest.mark.skipif(
    "ROCFUSE_TEST_HIP" not in os.environ,
    reason="needs ROCFUSE_TEST_HIP (see docs/internals/testing.md)",
)


def _released(name):
    program = rocfuse.load(RELEASE / f"{name}.rocfuse", SAMPLES[name].parameters())
    return program, SAMPLES[name].inputs()


def _compiled(model, runs, **options):
    program = rocfuse.compile(model, "gfx942", **options)
    return program, [[np.asarray(feeds[name]) for name in program.inputs] for feeds in runs]


def _speech():
    """It looks a length up, reads that back, and draws as many random numbers."""
    nodes = [
        node("Gather", "table ids", "durations", name='a "bad" ??/ */ name, %s é'),
        node("ReduceSum", "durations", "total", keepdims=0),
        node("Range", "zero total one", "frames", name="frames"),
        node("Cast", "frames", "times", to=1),
        node("RandomUniformLike", "times", "noise"),
        node("Add", "times noise"),
    ]
    known = {"table": np.int64([0, 1, 2, 9]), "zero": np.int64(0), "one": np.int64(1)}
    runs = [{"ids": np.int64(x)} for x in ([1, 2], [3, 1], [0, 0])]
    return _compiled(model_of(nodes, runs[0], "y", known), runs, symbols={"frames": (0, 6, 12)})


def _sums():
    """Its inputs broadcast, within a limit, and may be empty."""
    nodes = [node("Add", "a b", "c"), node("ReduceSum", "c zero", "z"), node("Add", "c d")]
    model = model_of(nodes, {x: (f"{x}.rows", 2) for x in "abd"}, "y z", {"zero": np.int64([0])})
    rows = (3, 3, 3), (1, 3, 1), (3, 1, 3), (0, 0, 0), (700, 700, 700), (1, 0, 0)
    return _compiled(model, [{x: normal(n, 2) + n for x, n in zip("abd", r)} for r in rows])


def _split_product():
    """At few rows, its variant has partial sums and flags."""
    model = model_of([node("MatMul", "x w")], {"x": ("m", 2048)}, "y", {"w": normal(2048, 16)})
    runs = [{"x": normal(m, 2048)} for m in (3, 17)]
    return _compiled(model, runs, symbols={"m": (1, 4, 32)})


def _lookup():
    runs = [{"x": np.float32([10, 20, 30, 40]), "i": np.int64([2, -3, 0, 0])}]
    return _compiled(model_of([node("Gather", "x i")], runs[0]), runs)


def _lstm():
    model, inputs = layer(steps=2, hidden=256, outputs="y")
    return _compiled(model, [inputs])


def _stack():
    """Its rows outgrow their first room, are empty, or are none."""
    body = [node("Concat", "v more", "w", axis=0), node("Neg", "v", "row")]
    inputs = {"x": ("m",), "more": ("k",), "n": np.int64(0)}
    model = model_of([control_flow.loop("n _ x", body, "go_i w row", "y z")], inputs, "y z")
    sizes = (9000, 4), (0, 2), (3, 0)
    return _compiled(model, [{"x": normal(m), "more": normal(0), "n": n} for m, n in sizes])


def _bound(is_branch):
    """Its condition waits for a read-back, and perhaps for a branch."""
    counted = [node("NonZero", "flags", "found"), node("Squeeze", "found zero", "past")]
    branch = [control_flow.choice(POSITIONS, [node("Neg", "x", "r")])]
    stored, yes = {"table": normal(12), "zero": np.int64([0])}, control_flow.YES
    nodes = [*counted, *(branch if is_branch else [*POSITIONS, node("Neg", "r")])]
    model = model_of(nodes, {"flags": (9,), "x": ("n",), "c": yes}, "y", stored)
    runs = [(3, yes), *[(4, control_flow.NO)] * is_branch]
    return _compiled(model, [{"flags": np.ones(9, "f"), "x": normal(n), "c": c} for n, c in runs])


def _controlled(name, **symbols):
    return lambda: _compiled(*getattr(control_flow, name)(), symbols=symbols)


MODELS = {
    "dense": lambda: _released("gemm-mfma"),
    "rows": lambda: _released("dynamic"),
    "gru": lambda: _released("cooperative"),
    "speech": _speech,
    "sums": _sums,
    "split": _split_product,
    "lookup": _lookup,
    "lstm": _lstm,
    "decoder": _controlled("merged_decoder", tokens=(1, 2, 3), cached=(0, 4, 9)),
    "scan": _controlled("scan", n=(0, 4, 64)),
    "growing": _controlled("growing"),
    "nested": _controlled("nested_loops"),
    "stack": _stack,
    "bound": lambda: _bound(False),
    "bound_branch": lambda: _bound(True),
    "inside": _controlled("read_back_inside"),
}


def _chat():
    state, symbols = stateful.CACHES | {"new_total": "total"}, {"past": (0, 4, 9), "new": (1, 1, 4)}
    return _compiled(stateful.decoder(), [], state=state, symbols=symbols | {"batch": (1, 1, 2)})


def _counter():
    """Only its state has the length of its output."""
    nodes = [node("Add", "old step", "new"), node("Neg", "old")]
    return _compiled(
        model_of(nodes, {"old": ("n",), "step": ()}, "y new"), [], state={"new": "old"}
    )


WITH_STATE = {"chat": _chat, "counter": _counter}


@functools.cache
def case(name):
    return (MODELS | WITH_STATE)[name]()


@functools.cache
def run_of(name, number=0, falls_back=False):
    """The inputs of one of a model's runs, and what Python makes of them."""
    program, runs = case(name)
    seed = [np.array(7)] if name == "speech" else []
    return [*runs[number], *seed], recorded(program, runs[number], falls_back, seed=7)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One executable holds all the models."""
    programs = {name: case(name)[0] for name in MODELS | WITH_STATE}
    return build(programs, tmp_path_factory.mktemp("exports"))


@pytest.fixture(scope="module")
def c(stub, folder):
    with hip_process(stub, folder) as process:
        process.open_hip()
        assert_runs(process, "lstm")  # HIP keeps what its queues allocate
        yield process


def stream_of(c):
    return c.made_by("hipStreamCreateWithFlags", 1)


@contextmanager
def capturing(c, stream):
    """Gives a function that replays the graph and waits, for use after the block."""

    def replay():
        c.call("hipGraphLaunch", c.made_by("hipGraphInstantiateWithFlags", graph, 0), stream)
        c.call("hipStreamSynchronize", stream)

    c.call("hipStreamBeginCapture", stream, 0)
    try:
        yield replay
    finally:
        place = c.store(bytes(8))
        assert c.call("hipStreamEndCapture", stream, place) & 0xFFFFFFFF == 0
        graph = c.word_at(place)


def assert_runs(c, name, falls_back=False):
    """Launch by launch, as the graphs are made, and as they are replayed."""
    with c.session(name) as session:
        for number in [*range(len(case(name)[1]))] * 4:
            inputs, run = run_of(name, number, falls_back)
            c.assert_gave(run, c.repeats(run, session, inputs))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_pythons_bits_and_frees_its_memory(c, name):
    before = c.call("stub_vram_bytes")
    assert_runs(c, name)
    assert c.call("stub_vram_bytes") == before


def test_the_models_cover_what_they_are_there_for():
    split, lstm, sums = (case(name)[0].manifest for name in ("split", "lstm", "sums"))
    assert any(form.flags != 0 and form.partials for form in split.forms())
    assert lstm.fallback and any(x.cooperative for x in lstm.launches)
    assert sums.broadcasting.not_all_one
    assert any(len(x.variants) > 1 for x in sums.template.dispatches)


@pytest.mark.parametrize("name", ["sums", "speech", "decoder", "growing"])
def test_tensors_on_the_gpu_and_results_that_stay_there(c, name):
    with c.session(name) as session:
        for number in range(len(case(name)[1])):
            arrays, run = run_of(name, number)
            inputs, stream = [c.on_gpu(x) for x in arrays], stream_of(c)
            own = [c.on_gpu(np.zeros_like(y)) for y in run.outputs]
            lent = [Tensor(memory=MEMORIES["DEVICE_RESULT"])] * len(own)
            for outputs in own, lent, [c.on_host(np.zeros_like(y)) for y in run.outputs]:
                results = c.repeats(run, session, inputs, outputs, stream)
                c.checked("rocfuse_wait", session)
                c.assert_gave(run, results)


def test_a_result_can_be_the_next_input(c):
    program, [[x, _]] = case("lookup")
    order, result = np.int64([1, 2, 3, 0]), Tensor(memory=MEMORIES["DEVICE_RESULT"])
    with c.session("lookup") as session:
        given = c.on_gpu(x)
        for _ in range(3):
            run = recorded(program, [x, order])
            [given], [x] = c.repeats(run, session, [given, order], [result]), run.outputs
        c.checked("rocfuse_wait", session)
        assert c.contents(given).tolist() == [40, 10, 20, 30]


def test_more_addresses_than_graphs(c):
    [x, i], run = run_of("lookup")
    indices, pool = c.on_gpu(i), c.on_gpu(np.tile(x, 260))
    with c.session("lookup") as session:
        for number in 0, 0, 1, 1, *range(260), 0, 0, 0:
            given = Tensor.like(x, pool.data + number * x.nbytes, "DEVICE")
            c.assert_gave(run, c.repeats(run, session, [given, indices]))


def test_without_a_seed_each_run_draws_its_own(c):
    [ids, _], run = run_of("speech")
    with c.session("speech") as session:
        for _ in range(4):
            c.repeats(run, session, [ids])
    seeds = {str(problem) for _, problem in c.gpu.problems}  # none of them is Python's
    c.gpu.problems.clear()
    assert len(seeds) == 4 and all(re.match(r"buffer \d starts", x) for x in seeds)


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("lookup", [np.float32([1, 2, 3, 4]), np.int64([0, 4, 0, 0])]),
        ("speech", [np.int64([1, -5])]),
        ("speech", [np.int64([3, 3])]),
        ("stack", [normal(1), normal(1), np.array(2)]),
        ("bound", [np.ones(9, "f"), normal(4), control_flow.YES]),
        ("bound_branch", [np.ones(9, "f"), normal(4), control_flow.YES]),
    ],
)
def test_bad_data_gives_pythons_message_and_the_session_goes_on(c, name, inputs):
    bad, (good_inputs, good) = recorded(case(name)[0], inputs, seed=7), run_of(name)
    with c.session(name) as session:
        for _ in range(3):
            with pytest.raises(Failure) as failure:
                c.repeats(bad, session, inputs, len(good.outputs))
            status = "BAD_DATA" if isinstance(bad.error, DataError) else "BAD_SHAPE"
            assert str(failure.value) == f"{status}: {bad.error}"
            c.assert_gave(good, c.repeats(good, session, good_inputs))


def test_bad_data_in_a_queued_run_is_reported_by_the_next_call(c):
    arrays = [np.float32([1, 2, 3, 4]), np.int64([0, 9, 0, 0])]
    bad, session = recorded(case("lookup")[0], arrays), c.create("lookup")
    inputs, outputs = [c.on_gpu(x) for x in arrays], [c.on_gpu(arrays[0])]
    for report in (
        lambda: c.checked("rocfuse_wait", session),
        lambda: (c.call("hipDeviceSynchronize"), c.run(session, inputs, outputs)),
        lambda: c.checked("rocfuse_destroy", session),
    ):
        c.repeats(bad, session, inputs, outputs)
        with pytest.raises(Failure, match="BAD_DATA: Gather:y: error: index 9 is out of range"):
            report()


def test_tensors_that_a_kernel_cannot_use_are_refused(c):
    [x, i], run = run_of("lookup")
    given, host = c.on_gpu(np.tile(x, 2)), c.on_host(x)
    at = functools.partial(Tensor.like, x, memory="DEVICE")
    cases = [
        (at(given.data + 4), host, "input 'x' is not aligned to 16 bytes"),
        (at(host.data), at(given.data), "input 'x' is not in the memory of the session's GPU"),
        (at(0), host, "input 'x' has no data"),
        (at(given.data), at(given.data), "output 'y' overlaps input 'x'"),
        (host, host, "output 'y' overlaps input 'x'"),
        (host, Tensor(memory=9), "output 'y' has an unknown kind of memory, 9"),
        (host, Tensor(), "output 'y' has element type none, expected F32"),
        (host, c.on_host(x[:3]), r"output 'y' has shape \(3,\), expected \(4,\)"),
    ]
    with c.session("lookup") as session:
        for source, result, complaint in cases:
            with pytest.raises(Failure, match=complaint):
                c.run(session, [source, i], [result])
        c.assert_gave(run, c.repeats(run, session, [x, i]))
    with c.session("rows") as session, pytest.raises(Failure, match=r"\(rows, 24\) = \(1, 24\)"):
        c.run(session, run_of("rows")[0], [c.on_host(np.zeros((2, 24), np.float16))])


@pytest.mark.parametrize("name", ["split", "scan", "lstm"])
def test_a_run_can_be_captured_and_its_memory_is_kept(c, name):
    (arrays, run), stream = run_of(name), stream_of(c)
    inputs = [c.on_gpu(x) for x in arrays]
    outputs = [c.on_gpu(np.zeros_like(y)) for y in run.outputs]
    with c.session(name) as session:
        c.repeats(run, session, arrays)
        with capturing(c, stream) as replay:
            c.run(session, inputs, outputs, stream)
            with pytest.raises(Failure, match="input 'x' must be given on the GPU in a run that"):
                c.run(session, arrays, outputs, stream)
        last_arrays, last = run_of(name, len(case(name)[1]) - 1)
        c.repeats(last, session, last_arrays)
        captured = run_of(name, 0, name == "lstm")[1]
        c.gpu.expected += captured.launches
        replay()
        c.assert_gave(captured, outputs)


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("speech", "its shapes depend on its data"), ("rows", "once at these shapes before")],
)
def test_what_a_capture_cannot_hold(c, name, complaint):
    (arrays, run), stream = run_of(name), stream_of(c)
    inputs, outputs = ([c.on_gpu(x) for x in side] for side in (arrays, run.outputs))
    with c.session(name) as session, capturing(c, stream), pytest.raises(Failure, match=complaint):
        c.run(session, inputs, outputs, stream)


class Twins:
    """A model with state, in Python and in C."""

    def __init__(self, c, name, session):
        self.c, self.program, self.session = c, case(name)[0], session
        self.program.state.reset()

    def run(self, *inputs):
        """Return Python's error, if both fail."""
        run = recorded(self.program, inputs)
        if run.error is None:
            self.c.assert_gave(run, self.c.repeats(run, self.session, inputs))
            return None
        with pytest.raises(Failure) as failure:
            self.c.repeats(run, self.session, inputs, 1)
        assert str(failure.value).partition(": ")[2] == re.sub(" for .* = .*;", ";", str(run.error))
        return str(run.error)

    def say(self, *words, batch=1):
        mask = np.ones((batch, self.program.state.lengths["past"] + len(words)), np.int64)
        return self.run(np.int64([words] * batch), mask)

    def agreed_state(self):
        theirs = list(self.program.state.read().values())
        for ours, array in zip(self.c.read_state(self.session, len(theirs)), theirs):
            np.testing.assert_array_equal(ours, array, strict=True)
        return theirs


def test_a_decoder_keeps_its_state_through_failures_until_it_is_reset(c):
    with c.session("chat") as session:
        both = Twins(c, "chat", session)
        both.agreed_state()
        assert [both.say(1, 2, 3), both.say(4), both.say(5)] == [None] * 3
        assert "index 99 is out of range" in both.say(6, 99)
        assert "reset the state to change its shape" in both.say(6, batch=2)
        assert "disagree" in both.run(np.int64([[6]]), np.ones((1, 3), np.int64))
        assert [both.say(6), both.say(7), both.say(8)] == [None] * 3
        assert "is full: it holds 8 of 9 rows, and this run adds 2" in both.say(1, 1)
        assert both.agreed_state()[0].shape == (1, 2, 8, 8)
        both.program.state.reset()
        c.checked("rocfuse_reset_state", session)
        assert [both.say(3, 1, batch=2), both.say(2, batch=2)] == [None] * 2
        both.agreed_state()


def test_runs_that_are_queued_behind_a_bad_one_leave_no_trace(c):
    with c.session("chat") as session:
        both = Twins(c, "chat", session)
        both.say(1, 2)
        inputs = [np.int64([[99]]), np.ones((1, 3), np.int64)]
        result = [Tensor(memory=MEMORIES["DEVICE_RESULT"])]
        c.repeats(recorded(both.program, inputs), session, [*map(c.on_gpu, inputs)], result)
        with pytest.raises(Failure, match="index 99"):
            c.checked("rocfuse_wait", session)
        [y] = c.with_tensors("rocfuse_next_shapes", session, inputs, result)
        assert (y.shape, both.say(3)) == ((1, 2, 1, 8), None)
        both.agreed_state()


def test_state_moves_to_another_session(c):
    with c.session("chat") as first, c.session("chat") as second:
        both = Twins(c, "chat", first)
        both.say(1, 2, 3, batch=2)
        c.write_state(second, state := both.agreed_state())
        k, v, total = state
        for arrays, complaint in [
            ([k, v[:, :, :2], total], "state 'v' would have 2 rows and 'k' 3, but both have"),
            ([np.tile(k, (4, 1)), v, total], "state 'k' has 12 rows, but the cache has room for 9"),
            (
                [k, v[..., :4], total],
                r"state 'v' has shape \(2, 2, 3, 4\), expected \(batch, 2, past",
            ),
            ([k, v], "expected 3 states, got 2"),
        ]:
            with pytest.raises(Failure, match=complaint):
                c.write_state(second, arrays)
        both.session = second
        assert both.say(4, batch=2) is None
        both.agreed_state()


def test_state_whose_shape_no_input_gives_must_be_written(c):
    step, stream = np.array(2, np.float32), stream_of(c)
    with c.session("counter") as session:
        both = Twins(c, "counter", session)
        assert "write it before the first run" in both.run(step)
        both.program.state.write({"old": normal(5)})
        c.write_state(session, [normal(5)])
        assert [both.run(step) for _ in range(3)] == [None] * 3
        both.agreed_state()
        with capturing(c, stream), pytest.raises(Failure, match="state cannot be captured"):
            c.run(session, [step], 1, stream)


def test_part_of_a_gpu_takes_the_fallback_if_there_is_one(stub, folder):
    with hip_process(stub, folder, compute_units=2) as c:
        assert_runs(c, "lstm", falls_back=True)
        with pytest.raises(Failure, match=r"WRONG_GPU: kernel .* can hold \d+ in a cooperative"):
            assert_runs(c, "gru")
        c.gpu.expected.clear()


def test_another_architecture_and_a_gpu_that_is_not_there(stub, folder):
    with hip_process(stub, folder, isa="gfx1201") as c:
        with pytest.raises(
            Failure, match=r"WRONG_GPU: .* gfx942, but GPU 0 \(Stub GPU\) is gfx1201"
        ):
            c.create("dense")
        with pytest.raises(Failure, match="NO_GPU: there is no GPU 1: the driver finds 1"):
            c.create("dense", gpu=1)


def test_damaged_weights_are_refused(c, tmp_path):
    data = bytearray((c.folder / "dense_model.weights").read_bytes())
    data[1000] ^= 1
    (path := tmp_path / "damaged").write_bytes(data)
    with pytest.raises(Failure, match=r"BAD_WEIGHTS: .*damaged: the weights are damaged"):
        c.create("dense", path)


def test_the_example_builds_as_the_manual_says_and_runs(stub, tmp_path):
    assert main(["export", str(RELEASE / "gemm-mfma.rocfuse"), "-o", str(tmp_path)]) == 0
    subprocess.run(["cc", *tmp_path.glob("*.c"), *LIBRARIES], cwd=tmp_path, check=True)
    subprocess.run(["cc", "-shared", "-fPIC", REMOTE, "-o", tmp_path / "gpu.so"], check=True)
    run, gpu = (
        recorded(case("dense")[0], [np.ones((48, 64), np.float16)]),
        ExportedGpu(stub, tmp_path),
    )
    gpu.expected += run.launches
    preloaded = f"{tmp_path / 'gpu.so'} {gpu.environment['LD_PRELOAD']}"
    shown = subprocess.check_output(
        "./a.out",
        cwd=tmp_path,
        env=gpu.environment | {"LD_PRELOAD": preloaded},
        pass_fds=gpu.pipes,
        text=True,
    )
    gpu.close()
    bits = " ".join(f"{x:#x}" for x in run.outputs[0].view(np.uint16).flat[:6])
    assert shown == f"y [48, 32]: {bits} ...\n"
