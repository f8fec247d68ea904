"""Trying native code in a forked process, where it may abort or print without harm."""

import faulthandler
import os
import re
import resource
import tempfile
from collections.abc import Callable

from rocfuse.errors import Error

_REFUSED = 3


class Crashed(Error):
    """The process died. The message is the failed assertion, if it named one."""


def attempt(action: Callable[[], bytes]) -> bytes:
    """What `action` returns. If it raises, an Error with the first thing that it said."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as complaints:
        child = os.fork()
        if child == 0:
            status = _REFUSED
            try:
                faulthandler.disable()
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                os.dup2(complaints.fileno(), 2)
                output.write(action())
                output.flush()
                status = 0
            except Exception as problem:
                os.write(2, str(getattr(problem, "message", problem)).encode(errors="replace"))
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        stream = complaints if status else output
        stream.seek(0)
        said = stream.read()
    if status == 0:
        return said
    text = said.decode(errors="replace")
    if status == _REFUSED:
        raise Error(text.strip(": \n").partition("\n")[0])
    assertion = re.search(r"Assertion .* failed|LLVM ERROR: .*", text)
    raise Crashed(f"MLIR aborts ({assertion[0]})" if assertion else "MLIR crashes")
