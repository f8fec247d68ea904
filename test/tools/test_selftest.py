"""`rocfuse selftest`: that it passes what is right, and reports what is not."""

import json
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import programs
from support.fake_driver import FakeDriver

import rocfuse
from rocfuse.checking.compare import Expectation
from rocfuse.checking.selftest import bundle, runner
from rocfuse.checking.selftest.catalogue import catalogue
from rocfuse.checking.selftest.graphs import graph, single
from rocfuse.checking.selftest.recipe import compile_case
from rocfuse.checking.selftest.suites.functions import within_an_ulp
from rocfuse.checking.selftest.verdict import judge
from rocfuse.dialects import perf_config
from rocfuse.dialects.table import TABLE
from rocfuse.lowering.tile.tiling import tiling_of
from rocfuse.runtime.program import Program
from rocfuse.targets.architectures import architecture
from rocfuse.tools.main import main
from rocfuse.types.datatypes import DType

RECIPES = catalogue(architecture("gfx942"))
TEST_FOLDER = Path(__file__).parents[1]


@pytest.fixture
def selftest(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    return lambda *flags: (main(["selftest", *flags]), *capfd.readouterr())


def reported():
    report = json.loads(Path("rocfuse-selftest.json").read_text())
    return {case["name"]: (case["status"], *case["messages"]) for case in report["cases"]}


def scaling_trial():
    """A case that both the simulator and the fake GPU can run."""
    program, inputs = programs.scaling(), [programs.random(0)]
    return bundle.Trial(
        program, inputs, list(map(Expectation.exactly, program.run(inputs, "sim"))), ()
    )


@pytest.mark.slow
def test_a_case_of_each_group_passes(selftest):
    chosen = [
        "op/hip.where",
        "every-input/hip.gelu,approximate=tanh/bf16",
        "edge/product-then-cast-to-f16",
        "elementwise/3001x3xf32,3xf32",
        "transpose/67x131xf32/10",
        "reduction/301x35xf32/axes=0",
        "matmul/ragged/bf16",
        "conv/depthwise/f16",
        "matrix-unit/mfma-32x32x8/f16/conv",
        "network/residual/f16",
        "same-bits/casts",
    ]
    names = {name.split("/")[0]: name for name in (*reversed(RECIPES), *chosen)}.values()
    status, out, _ = selftest("--device", "sim", *(f"--only={name}" for name in names))
    assert reported() == dict.fromkeys(names, ("passed",))
    assert status == 0 and f"{len(names)} cases for gfx942 passed on the simulator" in out


@pytest.mark.large
@pytest.mark.parametrize("arch", ["gfx950", "gfx1151", "gfx1201", "sm_90"])
def test_every_case_passes_on_the_simulator(selftest, arch):
    assert selftest("--prepare", "all.zip", "--arch", arch)[0] == 0
    assert Path("all.zip").stat().st_size < 25_000_000
    status, out, _ = selftest("--bundle", "all.zip", "--device", "sim")
    assert status == 0, out


def test_a_bundle_can_be_run_in_part(selftest):
    assert selftest("--prepare", "b.zip", "--arch", "gfx1201", "--only", "edge/m??-of-nan")[0] == 0
    assert selftest("--bundle", "b.zip", "--device", "sim", "--only", "min", "-o", "r.json")[0] == 0
    report = json.loads(Path("r.json").read_text())
    assert (report["arch"], report["driver"]["name"], report["gpu"]) == ("gfx1201", "sim", None)
    assert [(x["name"], x["values"]) for x in report["cases"]] == [("edge/min-of-nan", 3)]


def test_every_op_has_a_case():
    assert {f"op/{name}" for name in TABLE} <= RECIPES.keys()


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1030", "gfx1151", "gfx1201", "sm_90"])
def test_every_matrix_unit_is_used_in_each_of_its_types(arch):
    target = architecture(arch)
    used = set()
    for name, make in catalogue(target).items():
        if name.startswith("matrix-unit/") and name.endswith("/matmul"):
            dtype, config = DType(name.split("/")[2]), perf_config.parse(make().gemm_config)
            used.add((tiling_of(config, dtype, target).instruction, dtype.numpy))
    assert used == {(unit, dtype.numpy) for unit in target.matrix_units for dtype in unit.dtypes}


def test_a_case_s_config_reaches_its_kernel():
    make = RECIPES["matrix-unit/mfma-32x32x2/f32/matmul"]
    [kernel] = compile_case(make, "gfx942").program.manifest.kernels.values()
    assert kernel.perf_config == make().gemm_config


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16])
def test_rounding_a_product_once_would_fail_at_every_element(dtype):
    recipe = RECIPES[f"edge/product-then-cast-to-{dtype}"]()
    (x, y), [expected] = recipe.inputs, recipe.expected
    step = float(ml_dtypes.finfo(dtype.numpy).eps)
    once = np.rint(x.astype(float) * y / step) * step
    assert expected.admits((x * y).astype(dtype.numpy)).all()
    assert not expected.admits(once.astype(dtype.numpy)).any()


def test_an_ulp_is_the_two_neighbours():
    truth = np.array([1 + 2**-12, -0.0, 1e-30, 65510, 1e9, np.nan, 5])
    allowed = within_an_ulp(truth, DType.F16, truth == 5)
    low = [1, -0.0, 0, 65504, np.inf, np.nan, -np.inf]
    high = [1 + 2**-10, -0.0, 2**-24, np.inf, np.inf, np.nan, np.inf]
    np.testing.assert_array_equal([allowed.low, allowed.high], [low, high])
    assert np.signbit(allowed.high[1])


@pytest.mark.slow
def test_wrong_and_broken_cases_do_not_stop_the_others(selftest):
    good = compile_case(RECIPES["edge/outer-broadcast"], "gfx942")
    subtracting = rocfuse.compile(graph(single("hip.sub"), *good.inputs))
    one_thread = replace(
        good.program.manifest,
        launches=tuple(
            replace(launch, block=(1, 1, 1)) for launch in good.program.manifest.launches
        ),
    )
    trials = {
        "wrong": replace(good, program=subtracting),
        "faults": replace(good, program=Program(one_thread, {}, {})),
        "other-bits": replace(good, expected=(), unfused=subtracting),
        "uncompiled": compile_case(RECIPES["matrix-unit/mfma-32x32x8/f16/matmul"], "gfx1151"),
        "good": good,
    }
    bundle.write(Path("b.zip"), "gfx942", trials.items())
    status, out, _ = selftest("--bundle", "b.zip", "--device", "sim")
    results = reported()
    assert [x[0] for x in results.values()] == ["failed", "error", "failed", "error", "passed"]
    assert "element [0, 0] is 9, but the reference gives 11" in results["wrong"][1]
    assert "does not compile" in results["uncompiled"][1]
    assert status == 1 and "FAILED wrong\n" in out and "1 of 5 cases" in out


ON_A_FAKE_GPU = f"""
import os, sys, time
sys.modules |= dict.fromkeys(["flydsl", "iree", "onnx", "onnx_ir", "elftools", "sympy"])
sys.path.append({str(TEST_FOLDER)!r})
from support.fake_driver import FakeDriver
from rocfuse.checking.selftest import report, runner
from rocfuse.runtime import program
from rocfuse.runtime.gpu import devices
from rocfuse.tools.main import main

def judge(name, *others, judge=runner.judge):
    if name == "dies":
        print("Memory access fault by GPU", file=sys.stderr, flush=True)
        os.kill(os.getpid(), 9)
    if name == "hangs":
        time.sleep(600)
    return judge(name, *others)

program.open_driver = devices.open_driver = lambda name, number=None: FakeDriver()
report._driver_version = lambda device: 7
runner.WORKER, runner.judge = (sys.executable, __file__), judge
sys.exit(main(sys.argv[1:]) if sys.argv[1] == "selftest" else runner.serve(*sys.argv[1:]))
"""


def test_a_bundle_runs_on_a_gpu_without_mlir_and_outlives_a_crash(selftest):
    Path("fake.py").write_text(ON_A_FAKE_GPU)
    trial = scaling_trial()
    bundle.write(Path("b.zip"), "gfx942", [(name, trial) for name in ("before", "dies", "after")])
    run = subprocess.run([sys.executable, "fake.py", "selftest", "--bundle", "b.zip"])
    assert run.returncode == 1
    assert reported() == {
        "before": ("passed",),
        "dies": ("error", "the process ended (Killed)", "Memory access fault by GPU"),
        "after": ("passed",),
    }
    report = json.loads(Path("rocfuse-selftest.json").read_text())
    assert report["gpu"] == {"name": "Fake GPU", "arch": "gfx942"}
    assert report["driver"] == {"name": "hip", "version": 7}


def test_a_case_that_hangs_is_given_up(selftest, monkeypatch):
    Path("fake.py").write_text(ON_A_FAKE_GPU)
    monkeypatch.setattr(runner, "WORKER", (sys.executable, "fake.py"))
    monkeypatch.setattr(runner, "PATIENCE_SECONDS", 0.5)
    bundle.write(Path("b.zip"), "gfx942", [("hangs", scaling_trial())])
    assert selftest("--bundle", "b.zip", "--device", "sim")[0] == 1
    assert reported() == {"hangs": ("error", "no result after 0.5 s")}


def test_a_graph_replay_that_does_nothing_is_noticed(monkeypatch):
    driver, trial = FakeDriver(), scaling_trial()
    replay = driver.launch_graph
    driver.launch_graph = lambda *x: None if driver.calls["launch_graph"] else replay(*x)
    monkeypatch.setattr("rocfuse.runtime.program.open_driver", lambda name, number: driver)
    verdict = judge("case", trial, "hip")
    assert verdict.status == "failed" and "ROCFUSE_GRAPHS=0" in verdict.messages[0]
    monkeypatch.setenv("ROCFUSE_GRAPHS", "0")
    assert judge("case", trial, "hip").status == "passed"
    monkeypatch.setenv("ROCFUSE_GRAPHS", "off")
    with pytest.raises(rocfuse.Error, match="must be 0 or 1"):
        judge("case", trial, "hip")


def test_a_kernel_that_does_not_repeat_itself_is_not_blamed_on_graphs(monkeypatch):
    driver, trial = FakeDriver(), scaling_trial()
    execute = driver.execute
    driver.execute = lambda *x: None if driver.calls["download"] > 2 else execute(*x)
    monkeypatch.setattr("rocfuse.runtime.program.open_driver", lambda name, number: driver)
    verdict = judge("case", trial, "hip")
    assert verdict.status == "failed" and "a second run gave other bits" in verdict.messages[0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--prepare out", "--prepare needs the target"),
        ("--prepare out --arch gfx1", "unknown architecture"),
        ("--prepare out --arch gfx942 --device sim", "takes neither"),
        ("--prepare out --arch gfx942 --only nothing", "no case matches 'nothing'; the groups are"),
        ("--prepare out --bundle b.zip", "not allowed with"),
        ("--arch gfx942 --device cuda -o out", 'runs on the device "hip" or "sim"'),
        ("--bundle b.zip --arch gfx942", "already compiled"),
        ("--bundle b.zip --device sim -o b.zip", "would overwrite"),
        ("--bundle b.zip --device sim -o no/out", "cannot write"),
        ("--bundle b.zip --device sim --only nothing -o out", "no case matches"),
        ("--bundle absent.zip", "absent.zip: error: cannot read"),
        ("--bundle out", "not a selftest bundle"),
        ("--bundle p.rocfuse", "not a selftest bundle"),
        ("--bundle future.zip", "format version 99"),
    ],
)
def test_bad_input_gets_one_message_and_changes_no_file(selftest, line, cause):
    Path("out").write_text("earlier")
    programs.scaling().save("p.rocfuse")
    bundle.write(Path("b.zip"), "gfx942", [("case", "does not compile")])
    with zipfile.ZipFile("future.zip", "w") as archive:
        archive.writestr("selftest.json", json.dumps({"format": bundle.FORMAT.name, "version": 99}))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, out, err = selftest(*line.split())
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
