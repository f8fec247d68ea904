"""`rocfuse doctor`, on machines that lack things or have broken ones."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support.fake_driver import FakeDriver

from rocfuse import Error
from rocfuse.lowering.codegen import toolchain
from rocfuse.runtime.program import Program
from rocfuse.tools import diagnosis
from rocfuse.tools.main import main


def rows_of(output):
    """By part: its state and details. Then the last line."""
    *lines, _, summary = output.splitlines()
    return {line[:17].strip(): tuple(line[18:].split(maxsplit=1)) for line in lines}, summary


def no_gpu(name, number=None):
    raise Error(f"no {name} here; advice")


@pytest.fixture
def doctor(monkeypatch, capfd, tmp_path):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    monkeypatch.setenv("ROCFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(diagnosis, "open_driver", no_gpu)
    return lambda: (main(["doctor"]), *rows_of(capfd.readouterr().out))


def fake_hip(monkeypatch, version):
    bindings = SimpleNamespace(hipRuntimeGetVersion=lambda: (0, version))
    monkeypatch.setitem(sys.modules, "rocm.bindings.hip", bindings)
    monkeypatch.setattr(diagnosis.hip_library, "attach", lambda api: None)


def fake_rocm(monkeypatch, folder, script, libraries=("ocml.bc", "ockl.bc")):
    """In an install without the wheel that has the tested tools."""
    monkeypatch.setitem(sys.modules, "iree", None)
    for part in ("llvm/bin/ld.lld", *(f"amdgcn/bitcode/{name}" for name in libraries)):
        (folder / part).parent.mkdir(parents=True, exist_ok=True)
        (folder / part).write_text(f"#!/bin/sh\n{script}\n")
        (folder / part).chmod(0o700)


def test_a_plain_install_compiles_and_nothing_is_left_behind(doctor, tmp_path):
    status, rows, summary = doctor()
    assert status == 0
    assert "iree-lld (LLD " in rows["linker"][1]
    assert rows["device libraries"] == ("ok", str(toolchain.rocm_tools().bitcode))
    assert rows["AMD GPU"] == ("absent", "no hip here")
    assert rows["trial"] == ("ok", "compiled a kernel for gfx942 and ran it on the simulator")
    assert summary == "This machine can: compile for AMD, compile for NVIDIA, simulate."
    assert not list(tmp_path.iterdir())


def test_the_users_rocm_and_every_amd_gpu_are_named(doctor, tmp_path, monkeypatch):
    def two_gpus(name, number=0):
        if name != "hip" or number > 1:
            no_gpu(name)
        return FakeDriver(("gfx1100", "gfx1036")[number], number=number)

    fake_hip(monkeypatch, 70125424)
    fake_rocm(monkeypatch, tmp_path / "rocm", "echo 'AMD LLD 19.0.0 (compatible with GNU linkers)'")
    monkeypatch.setattr(diagnosis, "open_driver", two_gpus)
    monkeypatch.setattr(diagnosis, "_trial", str)
    status, rows, summary = doctor()
    assert rows["linker"] == ("ok", f"{tmp_path}/rocm/llvm/bin/ld.lld (AMD LLD 19.0.0)")
    assert rows["AMD GPU"] == ("ok", "0: Fake GPU (gfx1100); 1: Fake GPU (gfx1036)")
    assert (status, rows["trial on AMD"]) == (0, ("ok", "hip"))
    assert summary.endswith("run on AMD.")


def test_a_rocm_that_is_too_old_is_broken(doctor, monkeypatch):
    fake_hip(monkeypatch, 60241134)
    monkeypatch.setattr(diagnosis, "_trial", str)
    status, rows, _ = doctor()
    assert (status, rows["HIP runtime"][0]) == (1, "BROKEN")
    assert re.match("HIP 6.2 .* install ROCm 6.3 or later", rows["HIP runtime"][1])


def test_each_broken_part_is_named(doctor, tmp_path, monkeypatch):
    fake_rocm(monkeypatch, tmp_path / "rocm", "echo 'no libz.so' >&2; exit 127", ["ocml.bc"])
    (tmp_path / "cache").mkdir()
    for name in ("cache", "tuning.db"):
        (tmp_path / "cache" / name).write_text("a note")
    status, rows, summary = doctor()
    broken = {part: detail for part, (state, detail) in rows.items() if state == "BROKEN"}
    assert (status, list(broken)) == (1, ["linker", "device libraries", "cache", "tuning database"])
    for detail, cause in zip(broken.values(), ["no libz.so", "no ockl.bc", "cannot write", "dama"]):
        assert cause in detail
    assert "AMD" not in summary


def test_a_trial_with_wrong_values_fails(doctor, monkeypatch):
    monkeypatch.setattr(Program, "run", lambda *_: [np.zeros(64)])
    status, rows, _ = doctor()
    assert status == 1
    assert rows["trial"] == ("BROKEN", "a kernel for gfx942 gave wrong values on the simulator")


def test_it_needs_none_of_what_it_looks_for(tmp_path):
    hidden = ["flydsl", "iree", "onnx", "nvidia", "cuda", "rocm", "rich", "elftools"]
    script = f"import sys; sys.modules.update(dict.fromkeys({hidden}))\n"
    script += "from rocfuse.tools.main import main; sys.exit(main(['doctor']))"
    environment = os.environ | {"ROCM_PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, env=environment)
    rows, summary = rows_of(done.stdout.decode())
    assert rows["MLIR bindings"] == ("absent", "not installed: pip install flydsl==0.5.0")
    assert "install iree-base-compiler" in rows["linker"][1]
    assert rows["linker"][1].endswith("is passed over, since it has no llvm/bin/ld.lld")
    assert "pip install 'rocfuse[hip]'" in rows["AMD GPU"][1]
    assert {state for state, _ in rows.values()} == {"ok", "absent"}
    assert (done.returncode, summary) == (1, "This machine can: only load and explain programs.")
