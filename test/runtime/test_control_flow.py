"""Programs with branches and loops: on the simulator, on the fake GPU, in files and in commands."""

import functools
import json
import re

import numpy as np
import onnx
import pytest
from support import control_flow
from support.archives import edited, members_of, write_members
from support.control_flow import NO, YES, choice, loop
from support.fake_driver import FakeTensor, consume
from support.onnx_models import constant, imported, model_of, node, normal, on_onnxruntime
from support.simulated_gpu import SimulatedGpu

import rocfuse
from rocfuse.checking.check import check
from rocfuse.dialects.syntax.printer import print_module
from rocfuse.runtime import timing
from rocfuse.tools.main import main

RANGES = {"merged_decoder": {"tokens": (1, 2, 3), "cached": (0, 4, 9)}, "scan": {"n": (0, 4, 64)}}
NAMES = ["merged_decoder", "scan", "growing", "nested_loops"]


@functools.cache
def compiled(name):
    model, runs = getattr(control_flow, name)()
    return rocfuse.compile(model, symbols=RANGES.get(name)), model, runs


def assert_right(results, model, inputs, tolerance=1e-5):
    for ours, theirs in zip(results, on_onnxruntime(model, inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)


@pytest.fixture
def gpu(monkeypatch):
    yield (driver := SimulatedGpu(monkeypatch))
    assert driver.faults == []


@pytest.mark.parametrize("name", NAMES)
def test_a_saved_program_matches_onnxruntime(name, tmp_path):
    program, model, runs = compiled(name)
    program.save(tmp_path / "p.rocfuse")
    loaded = rocfuse.load(tmp_path / "p.rocfuse")
    assert loaded.manifest == program.manifest
    for inputs in runs:
        assert_right(loaded.run(inputs, "sim"), model, inputs)


def test_only_the_branch_taken_is_launched_and_checked():
    program, _, runs = compiled("merged_decoder")
    first, later = (check(program, inputs) for inputs in runs[:2])
    assert all(x.passed for x in first + later)
    ops = [
        {op for x in run for op in program.manifest.kernels[x.kernel].ops} for run in (first, later)
    ]
    assert [("hip.exp" in x, "tensor.concat" in x) for x in ops] == [(True, False), (False, True)]
    assert len(first) + len(later) == len(program.report()["launches"]) + 1


def test_a_weight_that_both_branches_pack_is_kept_once():
    weights = compiled("merged_decoder")[0].manifest.types("weight")
    assert [x.shape for x in weights.values()].count((4, 4)) == 1


def test_a_scan_has_one_body_for_any_length(monkeypatch):
    program, model, _ = compiled("scan")
    assert len(program.report()["launches"]) == 2
    monkeypatch.setattr("rocfuse.runtime.stacks.FIRST_BYTES", 40)
    inputs = {"x": normal(1, 4), "u": normal(11, 4)}
    assert_right(program.run(inputs, "sim"), model, inputs)
    y, z = program.run(inputs | {"u": normal(0, 4)}, "sim")
    assert (y.tolist(), z.shape) == (inputs["x"].tolist(), (0, 1, 4))


@pytest.mark.parametrize("name", ["scan", "nested_loops"])
def test_loops_on_a_gpu_replay_graphs_and_allocate_nothing_new(name, gpu, monkeypatch):
    monkeypatch.setattr("rocfuse.runtime.stacks.FIRST_BYTES", 24)
    program, model, [inputs, *_] = compiled(name)
    with program:
        for _ in range(2):
            assert_right(program.run(inputs), model, inputs)
        gpu.calls.clear()
        assert_right(program.run(inputs), model, inputs)
        assert gpu.calls["launch_graph"] and not gpu.calls["launch"] + gpu.calls["allocate"]


def test_timing_has_the_launches_of_each_trip(gpu, monkeypatch):
    monkeypatch.setattr("rocfuse.runtime.timing._LAUNCH_REPEATS", 1)
    with compiled("scan")[0] as program:
        timings = timing.measure(program, [normal(1, 4), normal(3, 4)], samples=1)
    assert timings.launch_seconds == pytest.approx([1e-3] * 6)
    assert timings.total_seconds == pytest.approx(6e-3)


def test_a_scan_can_be_captured_and_keeps_its_memory(gpu):
    program, model, [inputs, _] = compiled("scan")
    given = {name: FakeTensor(gpu, x) for name, x in inputs.items()}
    outputs = [FakeTensor(gpu, normal(*shape)) for shape in [(1, 4), (5, 1, 4)]]
    with program:
        program.run(inputs)
        gpu.captures[5] = []
        program.run(given, stream=5, outputs=outputs)
        captured = gpu.captures.pop(5)
        program.run(inputs | {"u": normal(9, 4)})
        gpu.finish()
        gpu.execute(captured, 0)
        assert_right([consume(gpu, y) for y in outputs], model, inputs)


def test_a_branch_writes_into_the_outputs_on_a_gpu(gpu):
    square = node("MatMul", "x x", "r")
    model = model_of(
        [choice([square], [node("Concat", "x x", "r", axis=0)])], {"x": (2, 2), "c": YES}
    )
    with rocfuse.compile(model) as program:
        for c in YES, NO:
            inputs = {"x": normal(2, 2), "c": c}
            on_gpu = inputs | {"x": FakeTensor(gpu, inputs["x"])}
            assert_right([y.numpy() for y in program.run(on_gpu)], model, inputs)
        assert gpu.calls["copy"] == 0
        with pytest.raises(
            rocfuse.Error, match=r"output 'y' has shape \(2, 2\), expected 8 elements"
        ):
            program.run(on_gpu, outputs=[FakeTensor(gpu, normal(2, 2))])


def test_bad_data_counts_only_in_a_branch_that_is_taken():
    stray = [constant("i", [0, 5, 1]), node("Gather", "x i", "r", name="stray")]
    model = model_of([choice(stray, [node("Neg", "x", "r")])], {"x": (2,), "c": YES})
    program = rocfuse.compile(model)
    assert program.run([np.float32([1, 2]), NO], "sim")[0].tolist() == [-1, -2]
    with pytest.raises(rocfuse.Error, match=r"stray: error: .*index 5"):
        program.run([np.float32([1, 2]), YES], "sim")


def test_the_rows_of_a_stack_must_agree():
    nodes = [loop("n _ x", [node("Concat", "v x", "w", axis=0)], "go_i w v", "y z")]
    model = model_of(nodes, {"x": (1,), "n": np.int64(0)}, "y z")
    program, inputs = rocfuse.compile(model), {"x": normal(1), "n": np.array(1)}
    assert_right(program.run(inputs, "sim"), model, inputs)
    with pytest.raises(
        rocfuse.Error, match=r"trip 1 gives a row of shape \(2,\) to a stack of \(1,\)"
    ):
        program.run(inputs | {"n": np.array(2)}, "sim")


def test_the_imported_ir_compiles_in_f16_under_another_planner():
    model, [inputs] = control_flow.scan(9)
    text = print_module(imported(model))
    assert "rocfuse.loop @body1 ins(" in text
    program = rocfuse.compile(text, fusion="chains", dtype="f16")
    assert_right(program.run(inputs, "sim"), model, inputs, 2e-2)


def test_a_plan_covers_the_bodies(tmp_path, capsys):
    model, [inputs] = control_flow.scan(9)
    source, plan, page = (tmp_path / name for name in ("m.onnx", "plan.json", "page.html"))
    onnx.save(model, source)
    assert main(["explain", str(source), f"--save-plan={plan}", f"--html={page}"]) == 0
    assert main(["explain", str(source)]) == 0
    stages = r"\n0 +none +0.0 +loop of 9 trips.*: stage 1\n +1 each trip +0-1\s"
    assert re.search(stages, capsys.readouterr().out)
    pair = ["body1/matmul.0", "body1/add.0"]
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"forbid": [pair]}))
    program = rocfuse.compile(source, plan=plan)
    edges = program.report()["unfused"]
    assert [[x["producer"], x["consumer"]] for x in edges if x["reason"] == "forbidden"] == [pair]
    assert_right(program.run(inputs, "sim"), model, inputs)


@pytest.mark.parametrize(
    ("keys", "value", "complaint"),
    [
        (["kind"], "if", "has 1 bodies"),
        (["carried"], 9, "does not match its body"),
        (["conditional"], True, "does not match its body"),
        (["count"], '"n@1"', "needs 'n@1' too early"),
        (["bodies", 0, "stages"], 2, "does not match its body"),
        (["bodies", 0, "stages"], 0, "a body has no stage"),
        (["bodies", 0, "operands", 0, "buffer"], "y", "reads 'y' before"),
        (["bodies", 0, "arguments", 0, "buffer"], "x", "writes the input 'x'"),
        (
            ["bodies", 0, "arguments", 0, "shape"],
            ["n", 4],
            "is a tensor<1x4xf32>, and not|needs n = 5",
        ),
        (["results", 0, "buffer"], "z", "no launch writes output 'y'"),
    ],
)
def test_a_damaged_loop_is_refused(tmp_path, keys, value, complaint):
    program, _, runs = compiled("scan")
    program.save(path := tmp_path / "p.rocfuse")
    place = ["program", "template", "stages", 0, "controls", 0, *keys]
    write_members(path, edited(members_of(path), place, value))
    with pytest.raises(rocfuse.Error, match=complaint):
        rocfuse.load(path).run(runs[0], "sim")
