"""Launches whose workgroups wait for each other, on a fake GPU."""

from dataclasses import replace

import numpy as np
import pytest
from support import programs
from support.archives import edited, members_of, write_members
from support.fake_driver import FakeTensor
from support.programs import assert_scaled, random
from support.recurrences import layer

import rocfuse
from rocfuse.checking.simulator.program import SimulatedProgram
from rocfuse.runtime.timing import measure


def cooperating():
    """The middle one of three launches is cooperative."""
    manifest = programs.scaling_manifest()
    first, middle, last = manifest.launches
    middle = replace(middle, cooperative=True, grid=(8, 1, 1))
    manifest = replace(manifest, launches=(first, middle, last))
    return rocfuse.Program(manifest, programs.weights(), programs.LITERALS)


@pytest.mark.parametrize(("in_graphs", "graphs", "launches"), [(True, 1, 3), (False, 2, 3 + 2)])
def test_replays_keep_the_launch_cooperative(gpu, in_graphs, graphs, launches):
    gpu.has_cooperative_graphs = in_graphs
    with cooperating() as program:
        for seed in range(3):
            assert_scaled(random(seed), program.run([random(seed)]))
    assert (gpu.calls["create_graph"], gpu.calls["launch"]) == (graphs, launches)
    assert gpu.live["graph"] == 0


def test_a_gpu_too_small_is_refused_before_anything_runs(gpu):
    gpu.most_resident = 7
    with pytest.raises(rocfuse.Error, match=r"needs 8 workgroups .* can hold 7 .*per-step"):
        cooperating().run([random(0)])
    assert gpu.calls["launch"] == gpu.live["module"] == len(gpu.allocations) == 0


def test_the_flag_is_saved(tmp_path):
    cooperating().save(tmp_path / "model.rocfuse")
    launches = rocfuse.load(tmp_path / "model.rocfuse").report()["launches"]
    assert [launch["cooperative"] for launch in launches] == [False, True, False]


def lstm(symbols=None, **options):
    model, _ = layer(steps=2, hidden=256, outputs="y")
    for axis, name in zip(model.graph.input[0].type.tensor_type.shape.dim, symbols or ()):
        axis.dim_param = name
    return rocfuse.compile(model, "gfx942", symbols=symbols, **options)


@pytest.fixture(scope="module", params=["static", "dynamic"])
def default_lstm(request, tmp_path_factory):
    """As a file gives it back."""
    symbols = {"steps": (0, 2, 50), "batch": (1, 1, 3)} if request.param == "dynamic" else None
    lstm(symbols).save(path := tmp_path_factory.mktemp("lstm") / "p")
    return rocfuse.load(path)


@pytest.fixture
def launched(gpu):
    """The kernels that the fake GPU has been asked to run."""
    names = []
    gpu.capacity = 1 << 24
    gpu.execute = lambda kernels, stream: names.extend(name for name, _ in kernels)
    return names


def kernels_of(plan):
    return [launch.kernel for launch in plan.manifest.launches]


def test_the_fallback_gives_the_same_bits(default_lstm):
    program, planner = default_lstm, default_lstm.planner
    weights = {name: program.weight(name) for name in program.manifest.types("weight")}
    for shape in [(2, 1, 12), *([(3, 3, 12)] if program.symbols else [])]:
        x, plan = random(0, shape), planner.plan({"x": shape})
        assert plan.cooperative and not planner.fallback(plan).cooperative
        simulator, per_step = SimulatedProgram(program.manifest), planner.fallback(plan).manifest
        got = simulator.run(weights | {"x": x}, plan=per_step)["y"]
        np.testing.assert_array_equal(got, program.run([x], "sim")[0])


@pytest.mark.parametrize("room", [0, 1000])
def test_the_runtime_takes_the_form_that_fits(default_lstm, gpu, launched, room):
    gpu.most_resident, planner, x = room, default_lstm.planner, random(0, (2, 1, 12))
    plan = planner.typical if room else planner.fallback(planner.typical)
    with default_lstm as program:
        for _ in range(3):
            program.run([x])
        assert launched == 3 * kernels_of(plan)
        gpu.elapsed_seconds = lambda start, end: 1.0
        assert measure(program, [x], samples=1).manifest.launches == plan.manifest.launches


@pytest.mark.parametrize("in_graphs", [False, True])
def test_a_capture_gets_a_form_that_it_can_hold(default_lstm, gpu, launched, in_graphs):
    gpu.most_resident, gpu.has_cooperative_graphs = 1000, in_graphs
    planner = default_lstm.planner
    x, y = (FakeTensor(gpu, random(0, shape)) for shape in ((2, 1, 12), (2, 1, 1, 256)))
    with default_lstm as program:
        program.run([x], stream=7, outputs=[y])
        gpu.captures[7] = []
        program.run([x], stream=7, outputs=[y])
        captured = [name for name, _ in gpu.captures.pop(7)]
    assert captured == kernels_of(
        planner.typical if in_graphs else planner.fallback(planner.typical)
    )
    if not in_graphs:  # as on HIP, where these end no capture
        allowed = {f"{call} during a capture" for call in ("allocate", "free", "synchronize")}
        gpu.faults[:] = set(gpu.faults) - allowed


def test_a_path_that_was_asked_for_has_no_fallback():
    assert lstm(recurrence="fused").manifest.fallback is None


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (["dispatches", 1, "variants", 0, "launches", 0, "kernel"], "absent"),
        (["dispatches", 1, "variants", 0, "launches", 0, "inputs"], []),
        (["dispatches", 1, "variants", 0, "launches", 0, "block"], 1),
        (["types", "y", "shape", 3], 512),
    ],
)
def test_a_damaged_fallback_is_never_launched(default_lstm, gpu, launched, tmp_path, keys, value):
    default_lstm.save(path := tmp_path / "p")
    variants = default_lstm.manifest.fallback.dispatches[1].variants
    members, gpu.most_resident = members_of(path), 0
    for number in range(len(variants)):
        keys = [*keys[:3], number, *keys[4:]] if "variants" in keys else keys
        members = edited(members, ["program", "fallback", *keys], value)
    write_members(path, members)
    with pytest.raises(rocfuse.Error, match="program"):
        rocfuse.load(path).run([random(0, (2, 1, 12))])
    assert not launched
