"""The command line on a real GPU, AMD's or NVIDIA's."""

import json
from pathlib import Path

import numpy as np
import pytest

from rocfuse import Error
from rocfuse.runtime.gpu.devices import arch_for
from rocfuse.tools.main import main

BLOCK = str(Path(__file__).parents[2] / "examples" / "residual_block.mlir")


@pytest.fixture(scope="module", autouse=True)
def arch():
    try:
        return arch_for(None)
    except Error as problem:
        pytest.skip(f"needs a GPU: {problem}")


def test_every_case_of_the_selftest_passes(arch, tmp_path, capfd):
    status = main(["selftest", "-o", str(tmp_path / "report.json")])
    assert status == 0, capfd.readouterr()
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["arch"] == arch and report["gpu"]["name"] and report["driver"]["version"]
    assert report["totals"] == {"passed": len(report["cases"]), "failed": 0, "error": 0}


def test_the_example_is_timed_and_agrees_with_the_simulator(arch, tmp_path, capfd):
    on_gpu, simulated = str(tmp_path / "gpu.npz"), str(tmp_path / "sim.npz")
    assert main(["run", BLOCK, "--bench", "-o", on_gpu]) == 0
    assert "whole program" in capfd.readouterr().out
    assert main(["run", BLOCK, "--random", "--arch", arch, "--device", "sim", "-o", simulated]) == 0
    with np.load(on_gpu) as found, np.load(simulated) as expected:
        np.testing.assert_allclose(found["y"], expected["y"], rtol=1e-2, atol=1e-2)
