"""Trying native code in another process, where it may abort or print without harm."""

import faulthandler
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import IO, NoReturn

from rocfuse.support.errors import Error
from rocfuse.support.processes import child_environment

_REFUSED = 3

Action = Callable[[], bytes]


class Crashed(Error):
    """The process died. The message is the failed assertion, if it named one."""


def attempt(action: Action) -> bytes:
    """What `action`, which must pickle, returns. If it raises, an Error with what it first said."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as complaints:
        # Forking is far quicker, but can hang while another thread is busy, in BLAS for one.
        start = _forked if threading.active_count() == 1 else _spawned
        status = start(action, output, complaints)
        stream = complaints if status else output
        stream.seek(0)
        said = stream.read()
    if status == 0:
        return said
    text = said.decode(errors="replace")
    if status == _REFUSED:
        raise Error(text.strip(": \n").partition("\n")[0])
    if status == -signal.SIGXCPU:
        raise Error("MLIR takes more than the limit of time to read this")
    assertion = re.search(r"Assertion .* failed|LLVM ERROR: .*", text)
    raise Crashed(f"MLIR aborts ({assertion[0]})" if assertion else "MLIR crashes")


def _forked(action: Action, output: IO[bytes], complaints: IO[bytes]) -> int:
    child = os.fork()
    if child == 0:
        os.dup2(complaints.fileno(), 2)
        _act(action, output)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _spawned(action: Action, output: IO[bytes], complaints: IO[bytes]) -> int:
    serve = "from rocfuse.support.isolation import _serve; _serve()"
    return subprocess.run(
        [sys.executable, "-P", "-c", serve],
        input=pickle.dumps(action),
        stdout=output,
        stderr=complaints,
        env=child_environment(),
    ).returncode


def _serve() -> NoReturn:
    _act(pickle.load(sys.stdin.buffer), sys.stdout.buffer)


def _act(action: Action, output: IO[bytes]) -> NoReturn:
    status = _REFUSED
    try:
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        output.write(action())
        output.flush()
        status = 0
    except Exception as problem:
        os.write(2, str(getattr(problem, "message", problem)).encode(errors="replace"))
    finally:
        os._exit(status)
