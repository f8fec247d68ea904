"""The runtime on AMD's real HIP library, over a stub of a GPU. See docs/internals/testing.md."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rocfuse.support.processes import child_environment

HERE = Path(__file__).parent
PREFIX = Path(os.environ.get("ROCFUSE_TEST_HIP", ""))
SCENARIOS = [
    node.name
    for node in ast.parse((HERE / "scenarios.py").read_text()).body
    if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
]

pytestmark = pytest.mark.skipif(
    "ROCFUSE_TEST_HIP" not in os.environ,
    reason="needs ROCFUSE_TEST_HIP (see docs/internals/testing.md)",
)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(scenario, stub, tmp_path):
    environment = child_environment(
        HSA_STUB=str(stub),
        ROCM_PATH=str(PREFIX),
        # NumPy would load the system's libstdc++ first, and that may be too old for this HIP.
        LD_PRELOAD=str(PREFIX / "lib" / "libstdc++.so.6"),
    )
    command = [sys.executable, "-X", "faulthandler", HERE / "scenarios.py", scenario]
    subprocess.run(command, env=environment, cwd=tmp_path, timeout=300, check=True)
