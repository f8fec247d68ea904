"""Programs with state give what onnxruntime gives when its outputs are fed back."""

import threading

import numpy as np
import onnx
import pytest
from support.fake_driver import FakeTensor
from support.onnx_models import onnxruntime_session
from support.stateful import (
    CACHES,
    CAPACITY,
    F32,
    I64,
    WORDS,
    KernelGpu,
    decoder,
    model,
    normal,
    op,
)

import rocfuse
from rocfuse import Error
from rocfuse.checking.check import check, first_failure
from rocfuse.runtime.timing import measure
from rocfuse.tools.main import main

STATE = CACHES | {"new_total": "total"}
RANGES = {"past": (0, 16, CAPACITY), "new": (1, 1, 36), "batch": (1, 1, 2)}


class Peer:
    """onnxruntime, with the state on the host."""

    def __init__(self, source, state, **start):
        self.session, self.pairs, self.state = onnxruntime_session(source), state, start

    def run(self, inputs):
        names = [x.name for x in self.session.get_outputs()]
        results = dict(zip(names, self.session.run(None, inputs | self.state)))
        self.state = {name: results.pop(output) for output, name in self.pairs.items()}
        return list(results.values())


def assert_close(actual, expected):
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_allclose(x, y, atol=2e-5, rtol=1e-5, strict=True)


def assert_follows(program, peer, inputs, device="sim"):
    assert_close(program.run(inputs, device), peer.run(inputs))
    state = program.state.read()
    assert_close([state[name] for name in peer.state], peer.state.values())


def assert_same(state, other):
    assert state.keys() == other.keys()
    for name in state:
        np.testing.assert_array_equal(state[name], other[name], strict=True)


def words(past, new, batch=1):
    mask = np.ones((batch, past + new), np.int64)
    mask[-1, 1:2] = 0
    return {"ids": np.random.default_rng(past).integers(0, WORDS, (batch, new)), "mask": mask}


def decoder_peer(batch=1):
    empty = np.zeros((batch, 2, 0, 8), np.float32)
    return Peer(decoder(), STATE, k=empty, v=empty, total=np.zeros((batch, 1), np.int64))


@pytest.fixture(scope="module")
def compiled():
    return rocfuse.compile(decoder(), state=STATE, symbols=RANGES)


@pytest.fixture
def program(compiled):
    return compiled.bind(compiled.contents().parameters)


@pytest.fixture
def gpu(monkeypatch, compiled):
    yield (fake := KernelGpu(monkeypatch, compiled))
    assert fake.faults == []


@pytest.fixture(params=["sim", "hip"])
def device(request, gpu):
    return request.param


def test_a_cache_grows_until_it_is_full_and_then_loses_nothing(program, device):
    assert (list(program.inputs), list(program.outputs)) == (["ids", "mask"], ["y"])
    peer, past = decoder_peer(2), 0
    for new in (3, 1, 34, 1):
        assert_follows(program, peer, words(past, new, 2), device)
        past += new
        assert program.state.lengths == {"past": past}
    with pytest.raises(Error, match="'k' is full: it holds 39 of 40 rows, and this run adds 2"):
        program.run(words(past, 2, 2), device)
    assert_follows(program, peer, words(past, 1, 2), device)


def test_a_failed_run_loses_nothing(program, device):
    peer = decoder_peer()
    assert_follows(program, peer, words(0, 2), device)
    before = program.state.read()
    for inputs, outputs, complaint in (
        (words(2, 1) | {"ids": np.array([[WORDS]])}, None, "index 11 is out of range"),
        (words(3, 1), None, "the inputs disagree on"),
        (words(2, 1, 2), None, "reset the state to change its shape"),
        (words(2, 1), [np.zeros((1, 2, 2, 8), np.float32)], "output 'y' has shape"),
    ):
        with pytest.raises(Error, match=complaint):
            program.run(inputs, device, outputs=outputs)
        assert_same(program.state.read(), before)
    assert_follows(program, peer, words(2, 1), device)


def test_state_is_reset_written_saved_and_moved(program, gpu, tmp_path):
    peer = decoder_peer()
    for past, device in enumerate(("hip", "sim", "hip")):
        assert_follows(program, peer, words(past, 1), device)
    program.close()
    assert not gpu.allocations
    program.save(tmp_path / "a.rocfuse")
    loaded = rocfuse.load(tmp_path / "a.rocfuse")
    assert loaded.state.lengths == {"past": 0}
    loaded.state.write(program.state.read())
    assert_follows(loaded, peer, words(3, 1), "hip")
    loaded.state.reset()
    assert_follows(loaded, decoder_peer(2), words(0, 2, 2), "hip")


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"q": 0}, "no state 'q'"),
        ({"k": normal(0, 1, 2, 3, 8)}, "but both have the length 'past'"),
        (dict.fromkeys("kv", normal(0, 1, 2, 41, 8)), "41 rows, but the cache has room for 40"),
        ({"total": normal(0, 1, 1)}, "element type float32"),
        ([], "must be a dict"),
    ],
)
def test_bad_state_is_refused(program, given, complaint):
    with pytest.raises(Error, match=complaint):
        program.state.write(given)


def test_one_graph_serves_every_token(program, gpu):
    peer, y = decoder_peer(), FakeTensor(gpu, normal(0, 1, 2, 1, 8))
    ids, mask = (FakeTensor(gpu, np.ones((1, n), np.int64)) for n in (1, CAPACITY))
    for past in range(6):
        if past == 2:
            gpu.calls.clear()
        mask.type = mask.type.with_extent(1, past + 1)
        program.run([ids, mask], stream=past % 2, outputs=[y])
        inputs = {"ids": np.ones((1, 1), np.int64), "mask": np.ones((1, past + 1), np.int64)}
        assert_close([gpu.peek(y)], peer.run(inputs))
    assert gpu.calls["launch_graph"] == 4
    assert not {"launch", "create_graph", "allocate", "upload", "synchronize"} & gpu.calls.keys()


def test_two_programs_share_their_state_and_their_equal_weights(compiled, program, counter, gpu):
    weights = compiled.contents().parameters
    other, unlike = program.bind(weights), program.bind(weights | {"wv": weights["wv"] * 2})
    other.share(program)
    unlike.share(other)
    peer = decoder_peer()
    assert_follows(program, peer, words(0, 3), "hip")
    assert_follows(other, peer, words(3, 1), "hip")
    first, second, third = (x._session("hip", None, 0).launcher for x in (program, other, unlike))
    names = list(program.manifest.types("weight"))
    assert all(first.address_of(x) == second.address_of(x) for x in names)
    assert [x for x in names if first.address_of(x) == third.address_of(x)] == ["table"]
    del first, second, third
    with pytest.raises(Error, match="must share before it runs on a GPU"):
        other.share(program)
    with pytest.raises(Error, match="cannot share state"):
        counter.bind(counter.contents().parameters).share(program)
    program.close()
    assert_follows(other, peer, words(4, 1), "hip")
    unlike.close()
    other.close()
    assert not gpu.allocations


def test_a_bound_launch_stops_where_the_model_or_the_cache_ends(monkeypatch):
    nodes = [
        op("Concat", "old x", "new", axis=0),
        op("Shape", "new", "end"),
        op("Slice", "table zero end", "places"),
        op("Mul", "places new", "weighed"),
        op("ReduceSum", "weighed", "y"),
    ]
    weights = {"table": np.arange(9, dtype=np.float32), "zero": [0]}
    source = model(nodes, {"x": (F32, ["m"]), "old": (F32, ["n"])}, "y new", weights)
    for most, steps, complaint in ((7, 3, "is full"), (9, 4, r"needs n \+ m <= 9")):
        program = rocfuse.compile(source, state={"new": "old"}, symbols={"n": (0, 2, most)})
        gpu = KernelGpu(monkeypatch, program)
        x, y = (FakeTensor(gpu, np.ones(n, np.float32)) for n in (2, 1))
        step = program.bind_tensors([x], [y])
        for _ in range(steps):
            step.launch()
        with pytest.raises(Error, match=complaint):
            step.launch()
        assert gpu.peek(y) == sum(range(2 * steps)) and program.state.lengths == {"n": 2 * steps}


def test_the_report_counts_the_rows_that_are_moved(program):
    for past in (0, 30):
        launches = program.planner.at({"past": past}).manifest.launches
        [attention] = (x for x in launches if "y" in x.outputs)
        assert attention.bytes_read == 64 + (past + 1) * (2 * 64 + 8)
        [append] = (x for x in launches if "k" in x.outputs)
        assert "matmul" in append.kernel and append.bytes_written <= (3 + 2) * 64
    assert [x["buffer"] for x in program.report()["state"]] == ["k", "v", "total"]


@pytest.mark.slow
def test_checking_and_timing_leave_the_state_alone(program, gpu):
    program.run(words(0, 2), "hip")
    before = program.state.read()
    assert first_failure(check(program, words(2, 3))) is None
    assert measure(program, words(2, 1), samples=1).total_seconds > 0
    assert_same(program.state.read(), before)


@pytest.mark.slow
def test_the_commands_take_state(tmp_path, capsys):
    onnx.save(decoder(), path := tmp_path / "a.onnx")
    flags = [f"--state={a}={b}" for a, b in STATE.items()]
    flags += [f"--symbol={name}={':'.join(map(str, x))}" for name, x in RANGES.items()]
    saved = str(tmp_path / "a.rocfuse")
    assert main(["compile", str(path), "--arch=gfx942", *flags, "-o", saved]) == 0
    assert main(["check", saved, "--at=past=5"]) == 0
    assert main(["run", saved, "--random", "--device=sim"]) == 0
    assert main(["explain", saved]) == 0
    printed = capsys.readouterr().out
    assert "a cache is updated in place" in printed and "it advances the state" in printed


@pytest.mark.slow
def test_kernels_that_store_rows_and_load_lengths_are_tuned(tmp_path, monkeypatch):
    monkeypatch.setattr("rocfuse.tuning.build.modelled_gains", lambda chosen: chosen[:2])
    nodes = [op("MatMul", "x w", "row"), op("Concat", "old row", "new", axis=0)]
    inputs = {"x": (F32, [1, 64]), "old": (F32, ["n", 32])}
    source = model(
        [*nodes, op("Softmax", "new", "y", axis=0)], inputs, "y new", {"w": normal(0, 64, 32)}
    )
    options = {"state": {"new": "old"}, "symbols": {"n": (0, 16, 64)}}
    report = rocfuse.tune(source, "gfx942", device="sim", database=tmp_path / "t.db", **options)
    for part in ("store", "softmax"):
        kernel = next(x for x in report["kernels"].values() if part in x["summary"])
        assert kernel["problem"] is None and kernel["tried"].keys() == {"passed"}


def test_a_fault_in_a_branch_holds_the_state_back():
    def branch(*nodes):
        return onnx.helper.make_graph(nodes, "g", [], [onnx.ValueInfoProto(name="z")])

    rest = op("MatMul", "rows w", "product"), op("ReduceSum", "product", "z")
    branches = {
        "then_branch": branch(op("Gather", "new index", "rows"), *rest),
        "else_branch": branch(op("Neg", "new", "rows"), *rest),
    }
    nodes = [op("Concat", "old x", "new", axis=0), op("If", "picks", "y", **branches)]
    inputs = {"x": (F32, [1, 64]), "picks": (onnx.TensorProto.BOOL, []), "index": (I64, [1])}
    source = model(
        nodes, inputs | {"old": (F32, ["n", 64])}, "y new", {"w": normal(0, 64, 64) / 64}
    )
    program = rocfuse.compile(source, state={"new": "old"}, symbols={"n": (0, 4, 8)})
    assert program.planner.has_stages
    peer = Peer(source, {"new": "old"}, old=np.zeros((0, 64), np.float32))
    for seed in range(2):
        given = {"x": normal(seed, 1, 64), "picks": np.array(seed == 1), "index": np.array([1])}
        assert_follows(program, peer, given)
    with pytest.raises(Error, match="index 3 is out of range"):
        program.run(given | {"index": np.array([3])}, "sim")
    assert_follows(program, peer, given)


def scatter(**attributes):
    inputs = {"cache": (F32, [2, 3, 7, 4]), "rows": (F32, [2, 3, 2, 4]), "at": (I64, [2])}
    nodes = [op("TensorScatter", "cache rows at", "new", **attributes), op("Neg", "new", "y")]
    return model(nodes, inputs, "y new")


@pytest.mark.parametrize(("mode", "bad"), [("linear", 6), ("circular", -1)])
def test_a_scatter_writes_only_its_rows(mode, bad):
    program = rocfuse.compile(scatter(mode=mode), state={"new": "cache"})
    assert program.report()["launches"][0]["bytes_written"] == 2 * 3 * 2 * 4 * 4
    expected = np.zeros((2, 3, 7, 4), np.float32)
    for seed, at in enumerate(([0, 5], [3, 20 if mode == "circular" else 4])):
        rows = normal(seed, 2, 3, 2, 4)
        for item in range(2):
            expected[item][:, (at[item] + np.arange(2)) % 7] = rows[item]
        assert_close(program.run([rows, np.array(at)], "sim"), [-expected])
    with pytest.raises(Error, match=f"write index {bad} is outside"):
        program.run([rows + 1, np.array([1, bad])], "sim")
    assert_same(program.state.read(), {"cache": expected})
    assert first_failure(check(program, [rows, np.array([1, 2])])) is None


@pytest.fixture(scope="module")
def counter():
    """It picks its own next word, and two of its states trade places."""
    nodes = [
        op("Gather", "table word", "next"),
        op("Concat", "seen word", "all", axis=0),
        op("Identity", "a", "new_b"),
        op("Identity", "b", "new_a"),
        op("Identity", "a", "y"),
    ]
    inputs = {"word": (I64, [1]), "seen": (I64, ["n"]), "a": (F32, [4]), "b": (F32, [4])}
    source = model(nodes, inputs, "y next all new_a new_b", {"table": [1, 2, 3, 9, 4]})
    return rocfuse.compile(
        source, state={"next": "word", "all": "seen", "new_a": "a", "new_b": "b"}
    )


def test_steps_are_queued_without_waits_and_stop_at_the_first_fault(counter, monkeypatch):
    program, gpu = counter.bind(counter.contents().parameters), KernelGpu(monkeypatch, counter)
    assert program.symbols["n"][2] == 4096
    program.state.write({"a": normal(0, 4), "b": normal(1, 4)})
    step = program.bind_tensors([], [y := FakeTensor(gpu, normal(2, 4))])
    with monkeypatch.context() as queued:  # as if the GPU had not yet come to the bad word
        queued.setattr("rocfuse.runtime.gpu.faults.Faults.report", lambda self: None)
        for number in range(7):
            if number == 2:
                gpu.calls.clear()
            step.launch(number % 2)
            assert_close([gpu.peek(y)], [normal(min(number, 4) % 2, 4)])
    assert gpu.calls == dict.fromkeys(("launch_graph", "record"), 5)
    with pytest.raises(Error, match="index 9 is out of range"):
        program.wait()
    assert program.state.lengths == {"n": 4}
    assert program.state.read()["seen"].tolist() == [0, 1, 2, 3]
    gpu.captures[5] = []
    with pytest.raises(Error, match="a program with state cannot be captured"):
        step.launch(5)
    gpu.captures.clear()
    assert gpu.faults == []


def test_threads_take_turns(counter, monkeypatch):
    program, gpu = counter.bind(counter.contents().parameters), KernelGpu(monkeypatch, counter)
    program.state.write({"word": np.array([4])})
    threads = [
        threading.Thread(target=lambda n=n: [program.run([], stream=n) for _ in range(3)])
        for n in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert program.state.read()["seen"].tolist() == [4] * 12 and gpu.faults == []


@pytest.mark.parametrize("rows", ["past", 8], ids=["growing", "shared"])
def test_grouped_query_attention_appends_at_each_items_own_length(rows):
    nodes = [
        op("Shape", "mask", "shape", start=1),
        op("Cast", "shape", "total", to=onnx.TensorProto.INT32),
        op(
            "GroupQueryAttention",
            "x   k v last total",
            "y new_k new_v",
            num_heads=2,
            kv_num_heads=1,
        ),
    ]
    inputs = {"x": (F32, [2, 1, 32]), "last": (onnx.TensorProto.INT32, [2])}
    inputs |= {"mask": (I64, [2, "all"]), **dict.fromkeys("kv", (F32, [2, 1, rows, 8]))}
    source = model(nodes, inputs, "y new_k new_v")
    program = rocfuse.compile(source, state=CACHES)
    start = {name: normal(n, 2, 1, 3 if rows == "past" else rows, 8) for n, name in enumerate("kv")}
    start["v"][1, :, 2:] = np.nan
    program.state.write(start)
    peer = Peer(source, CACHES, **start)

    def step(total, last):
        mask = np.ones((2, total), np.int64)
        return {"x": normal(total, 2, 1, 32), "last": np.array(last, np.int32), "mask": mask}

    for total in (4, 5):
        inputs = step(total, [total - 1, total - 4])
        assert_close(program.run(inputs, "sim"), peer.run(inputs))
    before = program.state.read()
    assert_close([before["k"][0, :, :5]], [peer.state["k"][0, :, :5]])
    with pytest.raises(Error, match=r"seqlens_k (-2|99) is outside"):
        program.run(step(6, [-2, 99]), "sim")
    assert_same(program.state.read(), before)
    assert max(x["bytes_written"] for x in program.report()["launches"]) <= 2 * 32 * 4


def test_a_recurrence_goes_on_where_it_stopped():
    weights = {"w": normal(0, 1, 12, 3), "r": normal(1, 1, 12, 4)}
    inputs = {"x": (F32, [2, 1, 3]), "h": (F32, [1, 1, 4])}
    source = model([op("GRU", "x w r   h", "y new", hidden_size=4)], inputs, "y new", weights)
    program = rocfuse.compile(source, state={"new": "h"})
    peer = Peer(source, {"new": "h"}, h=np.zeros((1, 1, 4), np.float32))
    for seed in range(2):
        assert_follows(program, peer, {"x": normal(seed, 2, 1, 3)})


def test_any_kernel_can_work_on_a_length():
    """Here it is a row's length, a divisor, and the extent of a buffer and of an output."""
    nodes = [
        op("Concat", "old x", "new", axis=1),
        op("Softmax", "new", "weights"),
        op("Transpose", "new", "turned"),
        op("MatMul", "weights turned", "y"),
        op("Shape", "new", "shape"),
        op("Div", "shape three", "third"),
    ]
    inputs = {"x": (F32, [3, 9]), "old": (F32, [3, "n"])}
    source = model(nodes, inputs, "y third new", {"three": [3, 4]})
    program = rocfuse.compile(source, state={"new": "old"}, symbols={"n": (0, 9, 1000)})
    peer = Peer(source, {"new": "old"}, old=np.zeros((3, 0), np.float32))
    assert_follows(program, peer, {"x": normal(0, 3, 9)})
    program.state.write(start := {"old": normal(1, 3, 990)})
    assert_follows(program, Peer(source, {"new": "old"}, **start), {"x": normal(2, 3, 9)})
    assert program.planner.stage(0, {"n": 0}) is program.planner.stage(0, {"n": 990})


@pytest.mark.parametrize(
    ("state", "shapes", "complaint"),
    [
        ({"z": "k"}, None, "the model has no output 'z'"),
        ({"y": "z"}, None, "the model has no input 'z'"),
        ({"new_k": "k", "new_v": "k"}, None, "state names 'k' twice"),
        ({"new_k": "v"}, None, "it must have that type too, or be the input with rows appended"),
        (CACHES, {"k": [1, 2, 5, 8]}, "axis 2 of its input must be a dynamic dimension, not 5"),
        ({"y": 3}, None, "state must map the names of outputs to the names of inputs"),
    ],
)
def test_state_that_cannot_be_kept_is_refused(state, shapes, complaint):
    with pytest.raises(Error, match=complaint):
        rocfuse.compile(decoder(), state=state, shapes=shapes)
