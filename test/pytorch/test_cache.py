"""A cache that was filled ahead of time serves a process that has no compiler."""

import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from support.torch_models import Decoder, Residual  # noqa: E402

from rocfuse.pytorch import pieces  # noqa: E402
from rocfuse.support.processes import child_environment  # noqa: E402

AHEAD = {"arch": "gfx1151", "compile_only": True}

WITHOUT_A_COMPILER = f"""
import sys
sys.modules["flydsl"] = sys.modules["onnx"] = None
import torch, rocfuse

def function(x):
    return (x.relu() * 2).cummax(-1).values.softmax(-1)

compiled = torch.compile(function, backend="rocfuse", options={AHEAD})
compiled(torch.randn(4, 8))
print("hit")
try:
    compiled(torch.randn(5, 8))
except rocfuse.Error as error:
    print(error)
"""


@pytest.mark.slow
def test_a_warm_cache_needs_neither_mlir_nor_onnx(cache_folder):
    def function(x):
        return (x.relu() * 2).cummax(-1).values.softmax(-1)

    torch.compile(function, backend="rocfuse", options=AHEAD)(torch.empty(4, 8, device="meta"))
    command = [sys.executable, "-c", WITHOUT_A_COMPILER]
    done = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    hit, miss = done.stdout.splitlines()
    assert hit == "hit"
    assert miss.startswith("a graph that is not in the cache needs the MLIR bindings")
    assert "aten.cummax is not supported" in done.stderr


@pytest.mark.large
def test_a_cache_filled_at_one_size_serves_the_others(cache_folder):
    function = "lambda x: (x * x.shape[0]).softmax(-1)"
    compiling = f"torch.compile({function}, backend='rocfuse', dynamic=True, options={AHEAD})"
    fill = f"import torch; {compiling}(torch.empty(4, 8, device='meta'))"
    use = f"""
import sys, torch
compiled = {compiling}
compiled(torch.randn(50, 7)), compiled(torch.randn(3, 99))
assert not [name for name in sys.modules if name.partition(".")[0] in ("flydsl", "onnx")]
"""
    for script in (fill, use):
        command = [sys.executable, "-c", script]
        done = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
        assert done.returncode == 0 and "rocfuse" not in done.stderr, done.stderr


@pytest.mark.large
def test_the_cache_that_is_filled_for_the_gpu_tests_needs_no_compiler(tmp_path):
    settings = {"ROCFUSE_TEST_CACHE": str(tmp_path), "ROCFUSE_TEST_FILL": "sm_90"}
    tests = str(Path(__file__).with_name("test_gpu.py"))
    for hidden in ("", "sys.modules['flydsl'] = sys.modules['onnx'] = None;"):
        command = [sys.executable, "-c", f"import sys, pytest; {hidden} sys.exit(pytest.main())"]
        done = subprocess.run(
            [*command, tests], env=child_environment() | settings, capture_output=True, text=True
        )
        assert done.returncode == 0 and " passed" in done.stdout, done.stdout


def test_a_traced_float_is_left_on_the_host_wherever_the_model_is(monkeypatch, log):
    keys = []
    monkeypatch.setattr(pieces, "program_of", lambda graph, *_: keys.append(repr(graph)))
    compiled = torch.compile(
        lambda x, scale: x / scale**0.5, backend="rocfuse", dynamic=True, options=AHEAD
    )
    for device in ("cpu", "meta"):
        compiled(torch.ones(3, 4, device=device), 3.0)
    assert (keys, log.warnings) == ([keys[0]] * 2, "")


@torch.no_grad()
@pytest.mark.parametrize("family", ["resnet", "decoder"])
def test_a_key_names_neither_the_device_nor_the_weights(family, monkeypatch):
    keys = []
    monkeypatch.setattr(pieces, "program_of", lambda graph, *_: keys.append(repr(graph)))
    for device in ("cpu", "meta"):
        with torch.device(device):
            model = Residual() if family == "resnet" else Decoder(16, 2)
            x = torch.randn(2, 3, 8, 8) if family == "resnet" else torch.randint(0, 50, (2, 4))
        torch.compile(model.eval(), backend="rocfuse", options=AHEAD)(x)
    assert keys == [keys[0]] * 2
