"""Trying native code in another process, where it may abort or print without harm."""

import faulthandler
import os
import re
import resource
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import IO, NoReturn

from rocfuse.support.errors import Error
from rocfuse.support.processes import Child, Pool, serve

_REFUSED = 3
_servers = Pool(lambda: Child((sys.executable, "-P", "-m", __name__)))

Action = Callable[[], bytes]


class Crashed(Error):
    """The process died. The message is the failed assertion, if it named one."""


def attempt(action: Action) -> bytes:
    """Run `action`, which must pickle. If it fails, raise an Error with the first line it said."""
    # Forking can hang while another thread is busy, in BLAS for one.
    status, said = _forked(action) if threading.active_count() == 1 else _served(action)
    if status == 0:
        return said
    text = said.decode(errors="replace")
    if status == _REFUSED:
        raise Error(text.strip(": \n").partition("\n")[0])
    if status == -signal.SIGXCPU:
        raise Error("MLIR takes more than the limit of time to read this")
    assertion = re.search(r"Assertion .* failed|LLVM ERROR: .*", text)
    raise Crashed(f"MLIR aborts ({assertion[0]})" if assertion else "MLIR crashes")


def _forked(action: Action) -> tuple[int, bytes]:
    """Return the child's status, and its output or else its complaints."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as complaints:
        if (child := os.fork()) == 0:
            os.dup2(complaints.fileno(), 2)
            _act(action, output)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        stream = complaints if status else output
        stream.seek(0)
        return status, stream.read()


def _served(action: Action) -> tuple[int, bytes]:
    """Have a process with one thread do the forking."""
    with _servers.borrowed() as server:
        answer: tuple[int, bytes] = server.ask(action)
    return answer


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


if __name__ == "__main__":
    serve(sys.argv[1], _forked)
