"""The bundled examples, and the script that sets up for them."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from support.onnx_models import model_of, node

from rocfuse.tools.main import main

ROOT = Path(__file__).parents[2]
BLOCK = str(ROOT / "examples" / "residual_block.mlir")


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", "gfx1151"])
def test_the_residual_block_is_two_right_kernels(arch, capfd):
    assert main(["check", BLOCK, "--arch", arch]) == 0
    assert f"2 launches for {arch}: all match" in capfd.readouterr().out


OUTPUTS = {
    "dense_layer.py": ["matches NumPy"],
    "host_op.py": ["hip.matmul, rocfuse.formula", "matches NumPy"],
    "host_pipeline.py": ["launch @exp_add_0", '"model.py":15:5', "the host's acme.all_reduce"],
    "threads.py": ["[0.0, 0.0, 1.0, 2.0]", "[-2.0, -1.0, 0.0, 0.0]", "[2.0, 1.0, 1.0, 2.0]"],
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_python_example(name, capfd):
    runpy.run_path(str(ROOT / "examples" / name))
    printed = capfd.readouterr().out
    assert [part for part in OUTPUTS[name] if part not in printed] == []


@pytest.mark.slow
def test_the_example_of_another_mlir_build():
    """In a process of its own, since IREE's bindings and ours cannot share one."""
    line = [sys.executable, ROOT / "examples" / "other_mlir_build.py"]
    printed = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout
    for part in ("@exp_tanh_0", '"model.py":10:5', "util.optimization_barrier"):
        assert printed.count(part) == 2


def test_speaking_with_either_kind_of_model(tmp_path):
    """The stand-in for both makes as many samples as its ids add up to."""
    speak = runpy.run_path(str(ROOT / "examples" / "speak.py"))
    nodes = [
        node("ReduceSum", "input", "total", keepdims=0),
        node("Unsqueeze", "total zero", "shape"),
        node("Slice", "scales zero one", "level"),
        node("Expand", "level shape"),
    ]
    inputs = {"input": np.int64([[0] * 7]), "input_lengths": np.int64([7]), "scales": (3,)}
    (model := tmp_path / "onnx" / "voice.onnx").parent.mkdir()
    known = {"zero": np.int64([0]), "one": np.int64([1])}
    model.write_bytes(model_of(nodes, inputs, "y", known).SerializeToString())
    config = {
        "phoneme_id_map": {"_": [0], "^": [1], "$": [2], "h": [20], "i": [21]},
        "inference": {"noise_scale": 0.25, "length_scale": 1, "noise_w": 0},
        "audio": {"sample_rate": 8000},
    }
    model.with_suffix(".onnx.json").write_text(json.dumps(config))
    speak["main"]([str(model), "hi", "--device=sim", "-o", output := str(tmp_path / "hi.wav")])
    with wave.open(output) as sound:
        assert sound.getframerate() == 8000
        assert np.frombuffer(sound.readframes(99), "<i2").tolist() == [8192] * 44

    (tmp_path / "tokenizer.json").write_text('{"model": {"vocab": {"h": 50, "i": 51}}}')
    np.float32(range(4)).repeat(256).tofile(voice := tmp_path / "voice.bin")
    feeds, rate = speak["kokoro_inputs"](model, "hi", 1.0, voice)
    assert feeds["input_ids"].tolist() == [[0, 50, 51, 0]] and rate == 24_000
    assert feeds["style"].tolist() == [[2.0] * 256]
    with pytest.raises(SystemExit, match="no phoneme 'x'"):
        speak["kokoro_inputs"](model, "xi", 1.0, voice)


def test_every_python_example_is_run():
    tests = "".join(path.read_text() for path in (ROOT / "test").rglob("test_*.py"))
    assert [path.name for path in (ROOT / "examples").glob("*.py") if path.name not in tests] == []


def executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def setup(tmp_path):
    """Runs scripts/setup in a project of its own."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "pyproject.toml").write_text("first")

    def run(*extras, python=sys.executable):
        line, env = [tmp_path / "scripts" / "setup", *extras], os.environ | {"PYTHON": str(python)}
        return subprocess.run(line, env=env, capture_output=True, text=True)

    return run


def test_setup_refuses_an_old_python(setup, tmp_path):
    executable(tmp_path / "old", '[ "$1" = -V ] && echo Python 3.9.2')
    run = setup(python=tmp_path / "old")
    assert run.returncode == 1 and not (tmp_path / ".venv").exists()
    assert "needs Python 3.11 or later" in run.stderr and "is Python 3.9.2" in run.stderr


def test_setup_installs_only_after_a_change(setup, tmp_path):
    executable(tmp_path / ".venv/bin/python", '[ "$1" = -c ] || echo "$*"')
    executable(tmp_path / ".venv/bin/pip", "")

    def installed(*extras):
        return setup(*extras).stdout.split()[-1:]

    assert [installed(), installed()] == [["."], []]
    assert [installed("test"), installed("test"), installed()] == [[".[test]"], [], []]
    (tmp_path / "pyproject.toml").write_text("second")
    assert [installed(), installed("test")] == [["."], [".[test]"]]
