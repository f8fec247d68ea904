"""Programs of several stages: on the simulator, on the fake GPU, in a file and in the commands."""

import json

import numpy as np
import pytest
from support.archives import edited, members_of, write_members
from support.onnx_models import model_of, node, normal, on_onnxruntime

import rocfuse
from rocfuse.checking.check import check
from rocfuse.dialects.syntax.printer import print_module
from rocfuse.frontends.onnx.importer import import_model
from rocfuse.mlir import new_context
from rocfuse.tools.main import main

SYMBOLS = {"frames": (1, 6, 12)}


def model():
    """As a speech model does, it repeats each row of a table for that row's duration."""
    nodes = [
        node("Gather", "table ids", "durations", name="lookup"),
        node("CumSum", "durations zero", "ends"),
        node("ReduceSum", "durations", "total", keepdims=0),
        node("Range", "zero total one", "frames", name="frames"),
        node("Unsqueeze", "frames last", "column"),
        node("Sub", "ends durations", "starts"),
        node("GreaterOrEqual", "column starts", "began"),
        node("Less", "column ends", "lasts"),
        node("And", "began lasts", "is_its"),
        node("Cast", "is_its", "weights", to=1),
        node("Tanh", "x", "early"),
        node("Mul", "weights early", "y"),
    ]
    known = {"table": np.int64([0, 1, 2, 9]), "zero": np.int64(0), "one": np.int64(1)}
    inputs = {"x": (3,), "ids": np.zeros(3, np.int64)}
    return model_of(nodes, inputs, "y early", known | {"last": np.int64([1])})


def inputs_for(*ids):
    return {"x": normal(3), "ids": np.int64(ids)}


@pytest.fixture(scope="module")
def program():
    return rocfuse.compile(model(), symbols=SYMBOLS)


@pytest.fixture
def path(program, tmp_path):
    program.save(tmp_path / "speech.rocfuse")
    return tmp_path / "speech.rocfuse"


def assert_right(results, inputs):
    for ours, theirs in zip(results, on_onnxruntime(model(), inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, strict=True)


def test_an_output_has_the_shape_that_the_data_gives(program, path):
    loaded = rocfuse.load(path)
    assert loaded.manifest == program.manifest and loaded.symbols == SYMBOLS
    assert str(loaded.outputs["y"]) == "tensor<(frames)x3xf32>"
    for ids in (1, 0, 0), (2, 1, 2), (1, 3, 2):
        assert_right(loaded.run(inputs_for(*ids), "sim"), inputs_for(*ids))


def test_ops_are_fused_on_both_sides_of_the_wait(program):
    report = json.loads(json.dumps(program.report()))
    before, after = report["template"]["stages"]
    assert [read["extent"] for read in before["reads"]] == ["frames"] and after["dispatches"] == 1
    assert len(report["launches"][-1]["source_ops"]) >= 6
    assert report["buffers"]["y"]["shape"] == [6, 3]
    assert report["buffers"][before["reads"][0]["buffer"]]["role"] == "carried"


def test_a_launch_is_put_off_if_fewer_buffers_then_cross_the_wait():
    nodes = [
        node("Range", "zero count one", "frames"),
        node("Cast", "frames", "scale", to=1),
        node("Unsqueeze", "scale first", "row"),
        node("MatMul", "x w", "shift"),
        node("MatMul", "shift row"),
    ]
    inputs = {"x": normal(5, 16), "count": np.array(7)}
    known = {"w": normal(16, 1), "first": np.int64([0]), "zero": np.int64(0), "one": np.int64(1)}
    late = model_of(nodes, inputs, initializers=known)
    program = rocfuse.compile(late)
    assert len(program.manifest.types("carried")) == 1 and program.manifest.types("workspace")
    [ours], [theirs] = program.run(inputs, "sim"), on_onnxruntime(late, inputs)
    np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


def test_bad_data_stops_the_run_at_the_read_back(program):
    for ids, where, complaint in [
        ((3, 3, 0), "frames", "range is 18, but symbol 'frames' must be from 1 to 12"),
        ((0, 0, 0), "frames", "range is 0, but"),
        ((7, 3, 0), "lookup", "index 7 is out of range"),
    ]:
        with pytest.raises(rocfuse.Error, match=complaint) as caught:
            program.run(inputs_for(*ids), "sim")
        assert caught.value.where == where


def test_a_given_output_must_have_the_true_shape(program):
    outputs = [np.empty((5, 3), np.float32), np.empty(3, np.float32)]
    assert_right(program.run(inputs_for(2, 1, 2), "sim", outputs=outputs), inputs_for(2, 1, 2))
    with pytest.raises(rocfuse.Error, match=r"expected \(3, 3\) for frames = 3"):
        program.run(inputs_for(1, 1, 1), "sim", outputs=outputs)


def test_every_launch_is_checked_with_the_values_of_its_run(program):
    results = check(program, inputs_for(1, 3, 1))
    assert all(x.passed for x in results) and results[-1].elements == 33


def test_the_commands(path, capsys):
    np.save(ids := path.with_name("ids.npy"), np.int64([1, 2, 1]))

    def printed(command, *flags, status=0):
        assert main([command, str(path), *flags]) == status
        return "".join(capsys.readouterr())

    run = "run", "--device=sim", "--random", f"--input=ids={ids}"
    assert "tensor<4x3xf32>" in printed(*run)
    assert "data decides it" in printed(*run, "--at=frames=4", status=1)
    assert "all match" in printed("check", f"--input=ids={ids}")
    assert "with frames = 6" in printed("explain", f"--html={path.with_name('page.html')}")
    assert "with frames = 9" in printed("explain", "--at=frames=9")
    assert " at frames = " in printed("tune", "--device=sim")


def test_the_imported_ir_compiles_under_another_planner():
    text = print_module(import_model(model(), new_context()))
    assert "rocfuse.read_back" in text
    program = rocfuse.compile(text, fusion="chains", symbols={"frames": (2, 3, 4)})
    assert_right(program.run(inputs_for(2, 0, 1), "sim"), inputs_for(2, 0, 1))


@pytest.mark.parametrize(
    ("keys", "value", "complaint"),
    [
        ([0, "dispatches"], 0, "stages do not add up"),
        ([0, "reads", 0, "buffer"], "x", "needs one i64 in 'x'"),
        ([0, "reads", 0, "buffer"], "y", "reads 'y' before"),
        ([0, "reads", 0, "extent"], "frames*frames", "cannot be worked out"),
        ([0, "reads"], [], "cannot be worked out"),
    ],
)
def test_damaged_stages_are_refused(path, keys, value, complaint):
    write_members(path, edited(members_of(path), ["program", "template", "stages", *keys], value))
    with pytest.raises(rocfuse.Error, match=complaint):
        rocfuse.load(path)
