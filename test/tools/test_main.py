"""`rocfuse compile`, `run`, `check` and `compare`."""

import re
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import programs
from support.fake_driver import FakeDriver

import rocfuse
from rocfuse.runtime.gpu import devices
from rocfuse.runtime.program import Program
from rocfuse.support.errors import Error
from rocfuse.tools.main import main

ROOT = Path(__file__).parents[2]
MODEL = """
!T = tensor<2x3xf32>
func.func @main_graph(%ctx: !hip.context, %x: !T {onnx.name = "x"}, %y: !T {onnx.name = "x=[/b]"})
    -> (!T {onnx.name = "file"}, !T {onnx.name = "[red]\\1B:smile:"}) {
  %e = tensor.empty() : !T
  %w = hip.constant {value = dense<[1.0, 2.0, 3.0]> : tensor<3xf32>, source_name = "w"}
      : tensor<3xf32>
  %sum = hip.add(%ctx) ins(%x, %y : !T, !T) outs(%e : !T) -> !T
  %product = hip.mul(%ctx) ins(%sum, %w : !T, tensor<3xf32>) outs(%e : !T) -> !T
  %less = hip.sub(%ctx) ins(%product, %x : !T, !T) outs(%e : !T) : !T
  return %product, %less : !T, !T
}
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)
INPUTS = ("--input", "x=x.npy", "--input", "x=[/b]=y=.npy")


@pytest.fixture(scope="module")
def unfused():
    return rocfuse.compile(MODEL, arch="gfx1151", fusion="none")


@pytest.fixture
def command(tmp_path, monkeypatch, capfd, unfused):
    """Runs in a folder with a model, its Program and inputs. Gives the status, stdout, stderr."""
    monkeypatch.chdir(tmp_path)
    Path("model.mlir").write_text(MODEL)
    unfused.save("p.rocfuse")
    unfused.save("bare.rocfuse", weights=False)
    np.save("x.npy", X)
    np.save("y=.npy", np.ones_like(X))
    return lambda *flags: (main(flags), *capfd.readouterr())


def install_gpu(monkeypatch, open_driver):
    for module in ("program", "gpu.devices"):
        monkeypatch.setattr(f"rocfuse.runtime.{module}.open_driver", open_driver)


def test_the_version_is_the_package_s(capfd):
    with pytest.raises(SystemExit) as exit:
        main(["--version"])
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert (exit.value.code, capfd.readouterr().out) == (0, f"rocfuse {version}\n")


def test_compile_writes_to_the_current_folder_and_sums_up(command, monkeypatch):
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    flags = ["--arch", "gfx1201", "--fusion", "none", "--numerics", "fast", "--no-weights"]
    status, out, _ = command("compile", "../model.mlir", *flags)
    assert status == 0
    assert re.fullmatch(
        r"model.rocfuse: 3 launches of 3 kernels for gfx1201, 204 B moved, \d+ B of workspace\n",
        out,
    )
    program = rocfuse.load("model.rocfuse")
    assert program.report()["options"]["numerics"] == "fast"
    with pytest.raises(Error, match="without its weights"):
        program.run([X, X], "sim")


@pytest.mark.parametrize("source", ["model.mlir", "p.rocfuse"])
def test_run_saves_outputs_by_name(command, source):
    assert command("run", source, *INPUTS, "--device", "sim", "-o", "out") == (0, "", "")
    with np.load("out") as outputs:
        assert list(outputs) == ["file", "[red]\x1b:smile:"]
        np.testing.assert_array_equal(outputs["file"], (X + 1) * [1, 2, 3])


def test_run_prints_names_as_they_are(command):
    _, out, _ = command("run", "p.rocfuse", *INPUTS, "--device", "sim")
    assert [line.split(None, 2) for line in out.splitlines()[2:]] == [
        ["file", "tensor<2x3xf32>", "1, 4, 9, 4, 10, 18"],
        ["[red]\\x1b:smile:", "tensor<2x3xf32>", "1, 3, 7, 1, 6, 13"],
    ]


def test_run_takes_weights(command):
    np.savez("w.npz", w=np.float32([0, 0, 2]))
    _, out, _ = command("run", "bare.rocfuse", "--weights", "w.npz", *INPUTS, "--device", "sim")
    assert "0, 0, 6, 0, 0, 12" in out


def test_random_inputs_follow_the_seed(command):
    flags = ("run", "p.rocfuse", "--device", "sim", "--random", "--seed")
    first, again, other = (command(*flags, seed) for seed in "112")
    assert first[0] == 0 and first == again != other


def test_bf16_is_read_from_its_bits_or_from_f32_and_saved_as_f32(command):
    text = MODEL.replace("f32", "bf16")
    rocfuse.compile(text).save("bf16.rocfuse")
    np.save("x.npy", X.astype(ml_dtypes.bfloat16))
    assert command("run", "bf16.rocfuse", *INPUTS, "--device", "sim", "-o", "out.npz")[0] == 0
    with np.load("out.npz") as outputs:
        np.testing.assert_array_equal(outputs["file"], (X + 1) * np.float32([1, 2, 3]), strict=True)
    np.save("x.npy", X.astype(np.float16))
    assert "has element type float16" in command("run", "bf16.rocfuse", *INPUTS)[2]


@pytest.mark.slow
def test_bench_times_each_launch_and_the_whole(command, monkeypatch):
    driver, program = FakeDriver(), programs.scaling()
    install_gpu(monkeypatch, lambda name, number=None: driver)
    program.save("scaling.rocfuse")
    status, out, _ = command("run", "scaling.rocfuse", "--bench")
    *rows, whole, note = out.splitlines()[2:]
    times = [{"multiply": 3.0, "copy": 5.0}[x.kernel] for x in program.manifest.launches]
    assert status == 0 and "Fake GPU" in note
    assert [float(row.split()[2]) for row in rows] == times
    assert whole.split()[:3] == ["whole", "program", str(sum(times))]


@pytest.mark.parametrize(
    ("present", "arch"), [("gfx1201", "gfx1201"), ("sm_89", "sm_80"), ("sm_120", "sm_90")]
)
def test_the_default_target_is_the_gpu_s(monkeypatch, present, arch):
    def open_driver(name):
        if (name == "hip") != present.startswith("gfx"):
            raise Error("no such GPU")
        return FakeDriver(present)

    install_gpu(monkeypatch, open_driver)
    assert (devices.arch_for(None), devices.arch_for("sim")) == (arch, "gfx942")


def test_without_a_gpu_run_says_what_it_tried(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "rocm.bindings.hip", None)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    status, _, err = command("run", "model.mlir", "--random")
    assert status == 1
    assert re.fullmatch(r".*found no GPU; --device sim.*\[hip\].*\[cuda\]'\n", err)


@pytest.mark.slow
def test_a_program_runs_on_a_gpu_without_mlir_or_onnx(tmp_path):
    programs.scaling().save(tmp_path / "p.rocfuse")
    script = f"""
import sys
sys.path.append({str(ROOT / "test")!r})
from support.fake_driver import FakeDriver
from rocfuse.runtime import program
from rocfuse.tools.main import main
program.open_driver = lambda name, number: FakeDriver()
assert main(["run", "p.rocfuse", "--random"]) == main(["run", "p.rocfuse", "--bench"]) == 0
assert not {{"flydsl", "onnx", "onnx_ir"}} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 0


def test_check_lists_every_launch(command):
    status, out, _ = command("check", "p.rocfuse", "--input", "x=x.npy", "--seed", "3")
    assert status == 0
    assert [line.split()[-1] for line in out.splitlines()[2:-1]] == ["ok"] * 3


def test_check_names_the_first_kernel_that_differs(command, unfused):
    kernels = {
        name: replace(kernel, target_ir=re.sub("arith.(mulf|subf)", "arith.addf", kernel.target_ir))
        for name, kernel in unfused.manifest.kernels.items()
    }
    manifest = replace(unfused.manifest, kernels=kernels)
    Program(manifest, {"w": np.float32([1, 2, 3])}, {}).save("wrong.rocfuse")
    status, out, _ = command("check", "wrong.rocfuse")
    *rows, last = out.splitlines()[2:]
    assert (status, [row.split()[-1] for row in rows]) == (1, ["ok", "DIFFERS", "DIFFERS"])
    assert last.startswith(f"First to differ: launch 1, kernel '{manifest.launches[1].kernel}'")


def test_compare_has_a_row_for_each_planner(command):
    status, out, _ = command("compare", "model.mlir", "--arch", "gfx942")
    rows = [line.split() for line in out.splitlines()[2:]]
    assert (status, [row[0] for row in rows]) == (0, ["none", "chains", "graph"])
    assert rows[0][1:4] == ["3", "204", "B"]
    assert int(rows[2][1]) < 3 and int(rows[2][2]) < 204


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "give a command"),
        ("frobnicate", "invalid choice"),
        ("compile model.mlir -o out", "give the target with --arch"),
        ("compile model.mlir --arch gfx1 -o out", "unknown architecture 'gfx1'"),
        ("compile model.mlir --arch gfx942 --fusion all -o out", "invalid choice: 'all'"),
        ("compile model.mlir --arch gfx942 --shape x=9 -o out", "cannot be [9]"),
        ("compile model.mlir --arch gfx942 -o model.mlir", "would overwrite"),
        ("compile model.mlir --arch gfx942 -o no/out", "no/out: error: cannot write"),
        ("compile absent.onnx --arch gfx942 -o out", "absent.onnx: error: cannot read"),
        ("compile . --arch gfx942 -o out", "Is a directory"),
        ("compile out --arch gfx942 -o p.rocfuse", "out:1:"),
        ("compile p.rocfuse --arch gfx942 -o out", "this is a compiled program"),
        ("compare model.mlir --arch gfx942 --fusion none", "unrecognized arguments"),
        ("run p.rocfuse -o out", "no value for 'x' (tensor<2x3xf32>), 'x=[/b]' (tensor<2x3xf32>)"),
        ("run p.rocfuse --random -o p.rocfuse", "would overwrite"),
        ("run p.rocfuse --seed 1 -o out", "--seed is for random inputs"),
        ("run p.rocfuse --random --seed -1", "invalid seed"),
        ("run p.rocfuse --bench --device sim", "--bench needs a GPU"),
        ("run p.rocfuse --random --device cuda -o out", 'runs on the device "hip" or "sim"'),
        ("run p.rocfuse --input x.npy", "--input takes a name and a file"),
        ("run p.rocfuse --input z=x.npy", "there is no input 'z'"),
        ("run p.rocfuse --input x=x.npy --input x=x.npy", "given twice"),
        ("run p.rocfuse --random --input x=absent.npy", "absent.npy: error: cannot read"),
        ("run p.rocfuse --random --input x=x.npy -o x.npy", "x.npy: error: the output would"),
        ("run p.rocfuse --random --input x=objects.npy", "not a .npy file of numbers"),
        ("run p.rocfuse --random --input x=row.npy", "row.npy: error: input 'x' has shape (3,)"),
        ("run bare.rocfuse --random --device sim -o out", "give --weights"),
        ("run model.mlir --weights w.npz", "--weights is for a compiled program"),
        ("check bare.rocfuse --weights x.npy", "a .safetensors or .npz file"),
        ("check model.mlir", "give the target with --arch"),
        *(
            (f"{name} p.rocfuse {flag}", f"p.rocfuse: error: {flag.split()[0]} is for a model")
            for name, flag in [
                ("run", "--arch gfx1151"),
                ("run", "--fusion graph"),
                ("run", "--numerics exact"),
                ("check", "--dtype f16"),
                ("check", "--shape x=2x3"),
            ]
        ),
    ],
)
def test_bad_input_gets_one_message_and_changes_no_file(command, line, cause):
    Path("out").write_text("earlier")
    np.save("row.npy", X[0])
    np.save("objects.npy", np.array([{}]))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, out, err = command(*line.split())
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_closed_pipe_ends_the_command_quietly(command):
    line = [sys.executable, "-m", "rocfuse", "run", "p.rocfuse", "--random", "--device", "sim"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
