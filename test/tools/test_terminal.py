"""A compile on a terminal, and one that is stopped."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

MODEL = Path(__file__).parents[2] / "examples" / "residual_block.mlir"
SHOW_CURSOR = b"\x1b[?25h"

STOPPED_WHILE = """
import os, signal, sys
from rocfuse.lowering.codegen import pool
from rocfuse.support import zips
from rocfuse.tools.main import main

def stop(*arguments):
    print(*(worker.process.pid for worker in workers), flush=True)
    os.kill(os.getpid(), int(sys.argv[2]))

def run(worker, job, run=pool._Worker.run):
    workers.append(worker)
    if sys.argv[1] == "generating" and worker is workers[0]:
        worker.process.send_signal(signal.SIGSTOP)
        stop()
    return run(worker, job)

workers, pool._Worker.run = [], run
if sys.argv[1] == "saving":
    zips._entry = stop
sys.exit(main(sys.argv[3:]))
"""


def on_a_terminal(folder, stage, number=0):
    """The exit status, the workers' ids, and all that the terminal was sent."""
    screen, terminal = pty.openpty()
    command = [sys.executable, "-c", STOPPED_WHILE, stage, str(int(number))]
    command += ["compile", MODEL, "--arch=gfx942", "-o", folder / "out.rocfuse"]
    environment = os.environ | {"TMPDIR": str(folder), "TERM": "xterm", "COLUMNS": "80"}
    shown = b""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment) as run:
        os.close(terminal)
        with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as stream:
            while piece := stream.read(4096):
                shown += piece
        return run.wait(), run.stdout.read().split(), shown


@pytest.mark.slow
def test_progress_is_shown_and_then_cleared(tmp_path):
    status, _, shown = on_a_terminal(tmp_path, "never")
    assert status == 0
    for text in (b"Reading the model", b"Fusing", b"Generating code", b"1/2", b"2/2"):
        assert text in shown
    assert shown.endswith(b"\x1b[2K") and SHOW_CURSOR in shown


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "number"), [("generating", signal.SIGINT), ("saving", signal.SIGTERM)]
)
def test_a_signal_leaves_no_worker_and_no_partial_file(stage, number, tmp_path, cache_folder):
    (tmp_path / "out.rocfuse").write_text("old")
    status, workers, shown = on_a_terminal(tmp_path, stage, number)
    assert status == 128 + number
    assert b"Traceback" not in shown and SHOW_CURSOR in shown
    assert workers and not any(Path("/proc", pid.decode()).exists() for pid in workers)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out.rocfuse": "old"}
    assert not list(cache_folder.rglob("*.partial"))
