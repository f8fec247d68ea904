"""The bundled examples, and the script that sets up for them."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rocfuse.tools.main import main

ROOT = Path(__file__).parents[2]
BLOCK = str(ROOT / "examples" / "residual_block.mlir")


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151"])
def test_the_residual_block_is_two_right_kernels(arch, capfd):
    assert main(["check", BLOCK, "--arch", arch]) == 0
    assert f"2 launches for {arch}: all match" in capfd.readouterr().out


def test_the_python_example(capfd):
    runpy.run_path(str(ROOT / "examples" / "dense_layer.py"))
    assert "matches NumPy" in capfd.readouterr().out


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
