"""Code generation workers: their failures, their threads, and what they leave behind."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.graphs import graph

import rocfuse
from rocfuse.lowering.codegen import pool
from rocfuse.lowering.codegen.jobs import Compiled, Job


def job(body="", declarations=""):
    source = f"""gpu.module @k [#rocdl.target<chip = "gfx942">] {{
      {declarations}
      llvm.func @k(%p: !llvm.ptr<1>) attributes {{gpu.kernel, rocdl.kernel}} {{
        %x = llvm.load %p : !llvm.ptr<1> -> f32
        {body or "%y = llvm.fneg %x : f32"}
        llvm.store %y, %p : f32, !llvm.ptr<1>
        llvm.return
      }}
    }}"""
    return Job(source, "gfx942")


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (job("%y = nonsense"), "nonsense"),
        (job("%y = llvm.intr.tanh(%x) : (f32) -> f32"), "no libcall"),
        (
            job("%y = llvm.call @absent(%x) : (f32) -> f32", "llvm.func @absent(f32) -> f32"),
            "absent",
        ),
        (job('%y = llvm.call_intrinsic "llvm.nvvm.ex2.approx.f32"(%x) : (f32) -> f32'), "."),
        (job('%y = llvm.call_intrinsic "llvm.amdgcn.tanh"(%x) : (f32) -> f32'), "tanh"),
    ],
    ids=["syntax", "error with a binary", "undefined symbol", "foreign op", "no instruction"],
)
def test_a_failure_is_an_error_and_spoils_no_other_job(bad, cause):
    [failed], after = pool.run_jobs([bad]), pool.run_jobs([job(), job()])
    with pytest.raises(rocfuse.Error, match=cause):
        raise failed
    assert all(isinstance(reply, Compiled) for reply in after)


def test_a_worker_that_dies_at_work(monkeypatch):
    run, folders = pool._Worker.run, []

    def crash(worker, job):
        folders.append(Path(worker.scratch))
        worker.process.kill()
        return run(worker, job)

    module = graph(lambda b, x: b.op("hip.neg", x), "8xf32")
    with monkeypatch.context() as patch:
        patch.setattr(pool._Worker, "run", crash)
        with pytest.raises(rocfuse.Error, match=r"cannot compile kernel '\w+'.* status -9"):
            rocfuse.compile(module)
    assert not folders[0].exists()
    assert len(rocfuse.compile(module).manifest.launches) == 1


def test_an_installed_rocm_does_not_change_the_code(monkeypatch, tmp_path):
    assert isinstance(before := pool.run_jobs([job()])[0], Compiled)
    for file in ("llvm/bin/ld.lld", "amdgcn/bitcode/ocml.bc"):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch()
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    assert pool.run_jobs([job()]) == [before]


@pytest.mark.slow
def test_compiling_from_several_threads():
    def binaries(size):
        program = rocfuse.compile(graph(lambda b, x: b.op("hip.neg", x), f"{size}xf32"))
        return [kernel.binary for kernel in program.manifest.kernels.values()]

    sizes = range(100, 106)
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(binaries, sizes)) == list(map(binaries, sizes))


def python(script, *arguments, **environment):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])} | environment
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


INTERRUPTED = """
import os, signal, sys
import rocfuse
from rocfuse.lowering.codegen import pool
from support.graphs import graph

def stall(worker, job, run=pool._Worker.run):
    print(worker.process.pid, flush=True)
    worker.process.send_signal(signal.SIGSTOP)
    os.kill(os.getpid(), signal.SIGINT)
    return run(worker, job)

signal.signal(signal.SIGINT, signal.default_int_handler)
module = graph(lambda b, x: b.op("hip.neg", x), "8xf32")
rocfuse.compile(module)
pool._Worker.run = stall
rocfuse.compile(module, cache=False).save(sys.argv[1])
"""


@pytest.mark.slow
def test_ctrl_c_leaves_no_worker_and_no_file(tmp_path):
    done = python(INTERRUPTED, tmp_path / "out.rocfuse", TMPDIR=str(tmp_path))
    assert done.returncode == -signal.SIGINT, done.stderr
    assert not Path("/proc", str(int(done.stdout))).exists()
    assert not list(tmp_path.iterdir())


SAVED = """
import sys
import numpy as np
import rocfuse
from rocfuse.dialects import constants
from support.checked import conv
from support.graphs import graph

def body(b, x, y):
    w = constants.create(np.arange(64, dtype=np.float32).reshape(8, 8, 1, 1), "w")
    z = b.op("hip.sin", conv(b, b.op("hip.add", conv(b, x, w), x), w))
    return b.op("hip.reduce_sum", z, b.integers([3])), b.op("hip.mul", b.transpose(y, [1, 0]), y)

module = graph(body, "1x8x5x12xf32", "33x33xf32")
rocfuse.compile(module, dtype="f16", cache=False).save(sys.argv[1])
"""


@pytest.mark.slow
def test_the_file_depends_on_neither_hashes_nor_the_temporary_folder(tmp_path):
    for seed, name in enumerate(["plain", """with spaces, 'single' "double" {braces} $HOME"""]):
        (folder := tmp_path / name).mkdir()
        done = python(SAVED, tmp_path / f"{seed}", TMPDIR=str(folder), PYTHONHASHSEED=f"{seed}")
        assert done.returncode == 0, done.stderr
        assert not list(folder.iterdir())
    assert (tmp_path / "0").read_bytes() == (tmp_path / "1").read_bytes()
