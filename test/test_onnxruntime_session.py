"""`rocfuse.onnxruntime.InferenceSession` beside onnxruntime's own."""

import queue

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from support.onnx_models import graph_of, model_of, node

import rocfuse
import rocfuse.onnxruntime as ours
from rocfuse.onnxruntime.graph import Graph
from rocfuse.onnxruntime.partitioning import outputs_of, partition

RANDOM = np.random.default_rng(0)
W = RANDOM.normal(size=(256, 256)).astype(np.float32) / 16


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def foreign(source, result):
    """A node that onnxruntime has and rocfuse has not. It keeps its input's shape."""
    return node("Scaler", source, result, domain="ai.onnx.ml", offset=[0.5], scale=[2.0])


def model(nodes, inputs, outputs="y", initializers=None, **options):
    made = model_of(nodes, inputs, outputs, initializers or {"w": W}, **options)
    made.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    return made


def sandwich(*middle, batch=1):
    nodes = [node("MatMul", "x w", "a"), *middle, node("MatMul", "b w")]
    return model(nodes, {"x": [batch, 256]})


class Pair:
    def __init__(self, source, options=None):
        source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
        self.theirs = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        self.ours = ours.InferenceSession(source, options, ["CPUExecutionProvider"], device="sim")

    def agree(self, names=None, **feed):
        results = self.ours.run(names, feed), self.theirs.run(names, feed)
        for actual, expected in zip(*results, strict=True):
            if np.asarray(expected).dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)
            else:
                np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.fixture(autouse=True)
def shared_cache(cache_folder, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("ROCFUSE_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "sessions"))


@pytest.fixture
def simulated(monkeypatch):
    """The inputs of each Program that has run."""
    seen, run = [], rocfuse.Program.run

    def spy(program, *arguments):
        results = run(program, *arguments)
        seen.append(list(program.inputs))
        return results

    monkeypatch.setattr(rocfuse.Program, "run", spy)
    return seen


def test_a_supported_model_is_one_program_with_the_usual_description(simulated, caplog, tmp_path):
    proto = model([node("Add", "x z")], {"x": ["n", 3], "z": [None, 3]})
    proto.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, ["n", 3]))
    helper.set_model_props(proto, {"character": "a\nb"})
    onnx.save(proto, tmp_path / "inf.model")
    pair = Pair(tmp_path / "inf.model")
    pair.agree(x=[[1, 2, 3]], z=onnxruntime.OrtValue.ortvalue_from_numpy(floats(1, 3)))
    assert (simulated, pair.ours.cpu_nodes, caplog.text) == ([["x", "z"]], [], "")
    for method in ("get_inputs", "get_outputs"):
        actual, expected = (getattr(x, method)() for x in (pair.ours, pair.theirs))
        assert [(x.name, x.type, x.shape) for x in actual] == [
            (x.name, x.type, x.shape) for x in expected
        ]
    for field, value in vars(pair.ours.get_modelmeta()).items():
        assert value == getattr(pair.theirs.get_modelmeta(), field)
    assert ours.SessionOptions is onnxruntime.SessionOptions


@pytest.mark.slow
def test_an_unknown_node_falls_back_alone_and_that_is_said_once(simulated, caplog, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(
        sandwich(foreign("a", "b"), batch="n"), path, save_as_external_data=True, location="w.bin"
    )
    pair = Pair(str(path))
    for batch in (1, 3, 0):
        pair.agree(x=floats(batch, 256))
    assert (simulated, pair.ours.cpu_nodes) == ([["x"], ["b"]] * 3, ["Scaler:b"])
    [message] = caplog.messages
    assert "'Scaler:b': ai.onnx.ml.Scaler is not supported" in message


def test_parts_are_convex_and_few_and_share_constants():
    nodes = [
        node("Neg", "w", "v"),
        node("Add", "x v", "a"),
        foreign("a", "b"),
        node("Relu", "a", "c"),
        foreign("c", "d"),
        node("Sum", "a b d v"),
    ]
    graph = Graph(model(nodes, {"x": [256]}, "y x v"))
    parts = partition(graph, refused={2, 4})
    assert [(x.nodes, x.is_compiled) for x in parts] == [
        ((1, 3), True),
        ((2, 4), False),
        ((5,), True),
    ]
    assert outputs_of(graph, parts) == [["a", "c"], ["b", "d"], ["y", "x", "v"]]
    assert [x.op_type for x in graph.cut((5,), ["y"]).graph.node] == ["Neg", "Sum"]


def test_a_parallel_branch_joins_a_later_part_of_its_kind():
    nodes = [foreign("x", "p"), node("Relu", "x", "a"), foreign("a", "q")]
    graph = Graph(model(nodes, {"x": [256]}, "p q"))
    assert [x.nodes for x in partition(graph, refused={0, 2})] == [(1,), (0, 2)]
    assert [x.nodes for x in partition(graph, refused={1})] == [(1,), (0, 2)]


def test_a_part_too_small_for_its_copies_stays_on_the_cpu(simulated, caplog):
    pair = Pair(sandwich(foreign("a", "c"), node("Relu", "c", "d"), foreign("d", "b")))
    pair.agree(x=floats(1, 256))
    assert simulated == [["x"], ["b"]]
    assert sorted(pair.ours.cpu_nodes) == ["Relu:d", "Scaler:b", "Scaler:c"]
    assert "'Relu:d': they are too little work" in caplog.text


@pytest.mark.slow
def test_ranks_that_only_a_run_shows(simulated):
    grow = node("ExpandDims", "a axis", "b", domain="com.microsoft")
    nodes = [node("MatMul", "x w", "a"), grow, node("MatMul", "b w")]
    pair = Pair(model(nodes, {"x": None, "axis": np.int32(0)}))
    for shape in ((2, 256), (3, 256)):
        pair.agree(x=floats(*shape), axis=np.array(0, np.int32))
    assert (simulated, pair.ours.cpu_nodes) == ([["x"], ["b"]] * 2, ["ExpandDims:b"])


def test_sequences_and_strings_stay_with_onnxruntime(simulated):
    nodes = [
        node("Cast", "text", "x", to=onnx.TensorProto.FLOAT),
        node("MatMul", "x w", "a"),
        node("SequenceConstruct", "a a", "y"),
    ]
    proto = model(nodes, {})
    proto.graph.input.append(helper.make_tensor_value_info("text", onnx.TensorProto.STRING, [256]))
    pair = Pair(proto)
    pair.agree(text=np.array(["0.5"] * 256, object))
    assert (simulated, sorted(pair.ours.cpu_nodes)) == ([["x"]], ["Cast:x", "SequenceConstruct:y"])


def test_a_type_that_numpy_lacks_is_never_passed_between_parts(simulated):
    half = node("Cast", "a", "h", to=onnx.TensorProto.BFLOAT16)
    text = node("Cast", "h", "t", to=onnx.TensorProto.STRING)
    pair = Pair(sandwich(half, text, node("Cast", "t", "b", to=onnx.TensorProto.FLOAT)))
    pair.agree(x=np.eye(1, 256, dtype=np.float32))
    assert simulated == [["x"], ["b"]]


def test_a_branch_with_an_unknown_node_falls_back_whole(simulated):
    then, otherwise = (
        graph_of([foreign("a", "p")], {}, "p"),
        graph_of([node("Neg", "a", "q")], {}, "q"),
    )
    branch = node("If", "flag", "b", then_branch=then, else_branch=otherwise)
    proto = sandwich(branch)
    proto.graph.input.append(helper.make_tensor_value_info("flag", onnx.TensorProto.BOOL, []))
    pair = Pair(proto)
    for flag in (True, False):
        pair.agree(x=floats(1, 256), flag=np.array(flag))
    assert (len(simulated), pair.ours.cpu_nodes) == (4, ["If:b"])


def test_a_feed_overrides_an_initializer(simulated):
    pair = Pair(model([node("Mul", "x s")], {"x": [3], "s": []}, "y", {"s": np.float32(2)}))
    assert [x.name for x in pair.ours.get_overridable_initializers()] == ["s"]
    for extra in ({}, {"s": np.array(5, np.float32)}, {"s": np.array(7, np.float32)}, {}):
        pair.agree(x=floats(3), **extra)
    assert simulated == [["x"], ["s", "x"], ["s", "x"], ["x"]]


def test_dimensions_of_one_name_may_differ(simulated):
    pair = Pair(model([node("Relu", "x")], {"x": ["None", "None"]}))
    pair.agree(x=floats(2, 2))
    pair.agree(x=floats(2, 5))
    assert len(simulated) == 2


def test_a_shape_that_the_program_refuses_runs_on_the_cpu(simulated, caplog):
    nodes = [node("Shape", "x", "n"), node("Resize", "x _ scale", mode="nearest")]
    pair = Pair(model(nodes, {"x": ["n"]}, "y n", {"scale": np.float32([0.3])}))
    pair.agree(x=floats(10))
    for size in (2**24 + 10, 2**24 + 20):
        pair.agree(["n"], x=np.zeros(size, np.float32))
    [message] = caplog.messages
    assert len(simulated) == 1 and "leaves runs like this one" in message


@pytest.mark.parametrize("middle", [node("Neg", "a", "x_1"), foreign("a", "x_1")])
def test_outputs_may_repeat_or_be_inputs_and_never_share_the_feed(middle):
    nodes = [node("MatMul", "x w", "a"), middle, node("MatMul", "x_1 w")]
    pair, x = Pair(model(nodes, {"x": [1, 256]}, "y y x x_1")), floats(1, 256)
    pair.agree(x=x)
    assert [output.name for output in pair.ours.get_outputs()] == ["y", "y", "x", "x_1"]
    assert not np.shares_memory(x, *pair.ours.run(["x"], {"x": x}))


def test_an_input_that_nothing_reads_keeps_no_node_on_the_cpu(simulated):
    proto = model([node("Relu", "x")], {"x": [3]})
    proto.graph.input.append(helper.make_tensor_value_info("text", onnx.TensorProto.STRING, [1]))
    Pair(proto).agree(x=floats(3), text=np.array(["a"]))
    assert simulated == [["x"]]


@pytest.mark.parametrize("shape", [["n", "n"], None])
def test_strings_may_come_as_lists(shape):
    proto = model([node("Identity", "text")], {})
    proto.graph.input.append(helper.make_tensor_value_info("text", onnx.TensorProto.STRING, shape))
    pair = Pair(proto)
    for text in (
        [["a", "é"]],
        np.array([["a"]]),
        np.array([[b"a"]], "S4"),
        np.array([["a"]], object),
    ):
        pair.agree(text=text)


def test_outputs_are_described_with_what_can_be_inferred():
    zip_map = node("ZipMap", "a", "z", domain="ai.onnx.ml", classlabels_int64s=range(256))
    nodes = [node("MatMul", "x w", "a"), node("Neg", "x", "b"), node("NonZero", "a", "c"), zip_map]
    proto = model(nodes, {"x": ["n", 256]}, "a b c z x w")
    for info, shape in zip(proto.graph.output, (["rows", "classes"], [None, None])):
        info.CopyFrom(helper.make_tensor_value_info(info.name, onnx.TensorProto.FLOAT, shape))
    pair = Pair(proto)
    actual, expected = (
        [(x.name, x.type, x.shape) for x in session.get_outputs()]
        for session in (pair.ours, pair.theirs)
    )
    assert actual == expected and actual[0][2] == ["rows", 256]
    [[actual]], [[expected]] = (x.run(["z"], {"x": W[:1]}) for x in (pair.ours, pair.theirs))
    assert actual == pytest.approx(expected, abs=1e-4)


def test_a_bound_that_only_data_breaks_runs_on_the_cpu(simulated, caplog):
    nodes = [
        node("Compress", "x keep", "kept"),
        node("Concat", "kept z", "both", axis=0),
        node("Shape", "both", "n"),
        node("Slice", "table zero n", "rows"),
        node("Add", "both rows"),
    ]
    inputs = {"x": [1], "keep": np.ones(1, bool), "z": ["m"]}
    pair = Pair(model(nodes, inputs, "y", {"table": floats(1), "zero": np.int64([0])}))
    for keep in (False, True):  # two elements outrun the table, whose one row is then broadcast
        pair.agree(x=floats(1), keep=np.array([keep]), z=floats(1))
    assert len(simulated) == 1 and "the model needs" in caplog.text


def test_bad_feeds_raise_what_onnxruntime_does(caplog):
    pair = Pair(model([node("Gather", "w i")], {"i": np.int64([0])}))
    good = np.int64([1])
    for names, feed, kind in [
        (None, {}, ValueError),
        (None, {"i": good, "j": good}, InvalidArgument),
        (["z"], {"i": good}, InvalidArgument),
        (None, {"i": np.int32([1])}, InvalidArgument),
        (None, {"i": np.int64([1, 2])}, InvalidArgument),
        (None, {"i": np.int64([256])}, InvalidArgument),
    ]:
        for session in (pair.ours, pair.theirs):
            with pytest.raises(kind):
                session.run(names, feed)
    assert not caplog.text
    answers = queue.Queue()
    for feed in ({"i": good}, {}):
        pair.ours.run_async(None, feed, lambda *answer: answers.put(answer), "mine")
        results, mine, failure = answers.get(timeout=60)
        assert (len(results), mine, bool(failure)) == (len(feed), "mine", not feed)


def test_a_failing_gpu_is_not_hidden(monkeypatch):
    pair = Pair(model([node("Relu", "x")], {"x": [3]}))

    def fail(*arguments):
        raise rocfuse.Error("not enough memory")

    monkeypatch.setattr(rocfuse.Program, "run", fail)
    with pytest.raises(rocfuse.Error, match="not enough memory"):
        pair.ours.run(None, {"x": floats(3)})


def test_weights_in_the_options_are_obeyed_and_an_optimised_file_is_whole(tmp_path, simulated):
    proto, options = sandwich(foreign("a", "b")), onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    ours.InferenceSession(proto.SerializeToString(), options, device="sim")
    assert [x.name for x in onnx.load(options.optimized_model_filepath).graph.input] == ["x"]
    Pair(proto, options).agree(x=floats(1, 256))
    assert len(simulated) == 2
    other = onnxruntime.OrtValue.ortvalue_from_numpy(W * 0.5)
    options.add_initializer("w", other)
    pair = Pair(proto, options)
    pair.agree(x=floats(1, 256))
    assert (len(simulated), len(pair.ours.cpu_nodes)) == (2, 3)


def test_what_is_no_model_is_named(tmp_path):
    (tmp_path / "cut.onnx").write_bytes(numpy_helper.from_array(W).SerializeToString()[:99])
    onnx.save(
        sandwich(foreign("a", "b")),
        tmp_path / "bare.onnx",
        save_as_external_data=True,
        location="w",
    )
    (tmp_path / "w").unlink()
    for name, complaint in [
        ("bare.onnx", "the tensor 'w' is in the file 'w', which is missing"),
        ("none.onnx", "No such"),
        ("cut.onnx", "damaged"),
        ("a.ort", "ORT format"),
    ]:
        with pytest.raises(rocfuse.Error, match=f"{name}: error: .*{complaint}"):
            ours.InferenceSession(tmp_path / name, device="sim")
