"""Runs each FileCheck test under test/lit."""

import subprocess
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parent / "lit"
FILES = sorted(path for path in ROOT.rglob("*.mlir") if "Inputs" not in path.parts)


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(ROOT)))
def test_lit(path):
    lit = Path(sysconfig.get_path("scripts")) / "lit"
    run = subprocess.run([lit, "--verbose", "--workers=1", path], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
