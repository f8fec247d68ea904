"""A persistent kernel's tables on a fake GPU, in a file, in a report and in the tuner."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from support.fake_driver import FakeTensor
from support.persistent import TableGpu, encoder, tokens

import rocfuse
from rocfuse.runtime.format.manifest import Footprint
from rocfuse.runtime.timeline import timelines
from rocfuse.runtime.timing import measure
from rocfuse.tools.main import main
from rocfuse.tuning.bench import Outcome
from rocfuse.tuning.race import race

ROWS = 16
SOURCE, INPUTS = encoder(1, ROWS, attends=False), tokens(ROWS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("persistent") / "model.rocfuse"
    rocfuse.compile(SOURCE, "gfx942", "persistent").save(path)
    return path


@pytest.fixture(scope="module")
def want(saved):
    return rocfuse.load(saved).run(INPUTS, "sim")[0]


@pytest.fixture
def program(saved):
    with rocfuse.load(saved) as loaded:
        yield loaded


@pytest.fixture
def gpu(monkeypatch, program):
    yield (driver := TableGpu(monkeypatch, program))
    assert driver.faults == []


def tensors(gpu, want):
    return [FakeTensor(gpu, INPUTS["x0"])], [FakeTensor(gpu, np.zeros_like(want))]


def test_other_tensors_need_no_other_table(gpu, program, want):
    pairs = [tensors(gpu, want) for _ in range(3)]
    program.run(pairs[0][0], outputs=pairs[0][1])
    allocations, uploads = gpu.calls["allocate"], gpu.calls["upload"]
    for inputs, outputs in pairs[1:] * 2:
        program.run(inputs, outputs=outputs)
        np.testing.assert_array_equal(gpu.peek(outputs[0]), want)
    assert (gpu.calls["allocate"], gpu.calls["upload"]) == (allocations, uploads)
    assert (gpu.calls["launch"], gpu.calls["launch_graph"]) == (3, 2)
    program.close()
    assert len(gpu.allocations) == 2 * len(pairs)


def test_a_run_can_be_captured(gpu, program, want):
    program.run(INPUTS)
    (inputs, outputs), gpu.captures[7] = tensors(gpu, want), []
    program.run(inputs, outputs=outputs, stream=7)
    [call] = gpu.captures.pop(7)
    gpu.finish()
    gpu.execute([call], 7)
    np.testing.assert_array_equal(gpu.peek(outputs[0]), want)


@pytest.mark.slow
def test_a_capture_that_finds_no_table_launches_the_phases_apart(monkeypatch, caplog):
    """A larger run moves the workspace, which outdates the smaller run's table."""
    source, symbols = encoder(1, "rows", attends=False), {"rows": (1, 2, 16)}
    with rocfuse.compile(source, "gfx942", "persistent", symbols=symbols) as program:
        gpu, small = TableGpu(monkeypatch, program), tokens(2)["x0"]
        [want], _ = program.run([small]), program.run(tokens(16))
        x, y = FakeTensor(gpu, small), FakeTensor(gpu, np.zeros_like(want))
        gpu.captures[7] = []
        program.run([x], outputs=[y], stream=7)
        calls = gpu.captures.pop(7)
        gpu.finish()
        gpu.execute(calls, 7)
        np.testing.assert_array_equal(gpu.peek(y), want)
    assert len(calls) == len(program.manifest.launches) and "phases stay apart" in caplog.text
    assert gpu.faults == []


def test_a_run_that_is_cut_short_does_not_poison_the_next(gpu, program, want):
    gpu.cut_short = rocfuse.Error("hipErrorLaunchFailure")
    with pytest.raises(rocfuse.Error, match="hipErrorLaunchFailure"):
        program.run(INPUTS)
    np.testing.assert_array_equal(program.run(INPUTS)[0], want)


def test_the_whole_is_timed_as_one_launch_and_its_phases_apart(gpu, program, monkeypatch):
    timed = []
    monkeypatch.setattr("rocfuse.runtime.timing._replay", lambda _, x, n: timed.append(x) or [1.0])
    assert len(measure(program, INPUTS).launch_seconds) == 3
    kernels = [launch.kernel for launch in program.manifest.launches]
    assert [calls[0].launch.kernel for calls in timed] == ["persistent", *kernels]


def test_a_timeline_is_in_seconds(gpu, program):
    [timeline], first = timelines(program, INPUTS), 0
    for phase, launch in zip(timeline, program.manifest.launches, strict=True):
        last = first + 3 * (launch.grid[0] - 1)
        assert (phase.kernel, phase.tiles) == (launch.kernel, launch.grid[0])
        ticks = [1e6 * x for x in (phase.claimed, phase.started, phase.ended)]
        assert ticks == pytest.approx([last, first + 1, last + 2])
        first = last + 3


def test_explain(gpu, saved, capfd):
    assert main(["explain", str(saved)]) == 0
    assert "joins launches 0-2, which leaves 1 launch." in capfd.readouterr().out
    assert main(["explain", str(saved), "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["persistent"]["stretches"] == [[0, 2]]
    assert main(["explain", str(saved), "--timeline"]) == 0
    heading, _, *rows, _, last = capfd.readouterr().out.splitlines()
    assert heading.split()[:3] == ["phase", "kernel", "tiles"] and "1 persistent launch" in last
    starts = [row.split()[-1].index("#") for row in rows]
    assert len(starts) == 3 and starts == sorted(set(starts))


def test_an_export_says_that_it_launches_the_phases_apart(saved, tmp_path, capfd):
    assert main(["export", str(saved), "-o", str(tmp_path / "c")]) == 0
    assert "launches each phase by itself" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"kernel": "nothing"}, "has no such kernel"),
        ({"block": 64}, "too few threads"),
        ({"block": 2048}, "out of range"),
        ({"arguments": 2}, "room for 2 arguments"),
        ({"passed": ("nothing",)}, "unknown buffer"),
        ({"settled": (9,)}, "arguments or tiles"),
        ({"footprints": (Footprint(0, (0,), ()),)}, "arguments or tiles"),
    ],
)
def test_a_damaged_description_is_refused(program, change, complaint):
    own, contents = program.manifest.persistent, program.contents()
    if not hasattr(own, *change):
        change = {"phases": {name: replace(x, **change) for name, x in own.phases.items()}}
    manifest = replace(program.manifest, persistent=replace(own, **change))
    with pytest.raises(rocfuse.Error, match=f"its persistent kernel .*{complaint}"):
        rocfuse.Program(manifest, contents.parameters, contents.literals)


def test_a_race_compares_bits(gpu, program, monkeypatch):
    monkeypatch.setattr("rocfuse.tuning.race.whole_times", lambda *_: [1.0, 2.0, 3.0])
    same = program.contents()
    other = replace(same, parameters={name: -x for name, x in same.parameters.items()})
    outcomes = race([same, same, other], "hip")
    assert [(x.status, x.seconds) for x in outcomes] == [("passed", 2)] * 2 + [("wrong", 0)]


@pytest.mark.parametrize(
    ("rival", "chosen"), [(8e-6, "persistent"), pytest.param(1e-5, "graph", marks=pytest.mark.slow)]
)
def test_compiles_follow_what_tune_measured(
    cache_folder, tmp_path, monkeypatch, capfd, rival, chosen
):
    def timed(default, other):
        assert default.manifest.persistent is None and other.manifest.persistent
        return [Outcome("passed", 1e-5), Outcome("passed", rival)]

    examiner = SimpleNamespace(name="Fake GPU", compute_units=304, race=timed, close=lambda: None)
    monkeypatch.setattr("rocfuse.tuning.tuner._examiner", lambda arch, device: examiner)
    monkeypatch.setattr("rocfuse.tuning.subjects.subjects_of", lambda manifest: [])
    onnx.save(SOURCE, path := tmp_path / "model.onnx")
    assert main(["tune", str(path), "--arch", "gfx942"]) == 0
    times = f"10.00 µs as graph, {rival * 1e6:.2f} µs as persistent. Compiles will use {chosen}."
    assert times in capfd.readouterr().out
    assert rocfuse.compile(path).report()["options"]["fusion"] == chosen
    assert rocfuse.compile(path, fusion="graph").manifest.persistent is None
    assert main(["db", "check"]) == 0
    assert "1 entry, 0 stale" in capfd.readouterr().out
