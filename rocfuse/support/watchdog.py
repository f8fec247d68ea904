"""A process that answers requests, such as to run a kernel, and may be lost in doing so.

After a kernel's fault, CUDA refuses every later call and HIP may abort. A kernel can also hang.
"""

import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from rocfuse.support.errors import Error
from rocfuse.support.processes import child_environment


class Lost(Error):
    """The process gave no answer."""

    def __init__(self, message: str, has_hung: bool, last_words: Sequence[str]) -> None:
        super().__init__(message)
        self.has_hung, self.last_words = has_hung, last_words


class Watched:
    """The process is given a descriptor for `serve`, and then `arguments`."""

    def __init__(self, command: Sequence[str], *arguments: str) -> None:
        self._pipe, far_end = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with far_end:
            self._process = subprocess.Popen(
                [*command, str(far_end.fileno()), *arguments],
                stdin=subprocess.DEVNULL,
                stderr=self._log,
                pass_fds=[far_end.fileno()],
                env=child_environment(),
                start_new_session=True,  # Ctrl-C is for the caller, who then stops the process
            )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: object, patience: float | None) -> Any:
        try:
            self._pipe.send(request)
            if self._pipe.poll(patience):
                return self._pipe.recv()
            problem, has_hung = f"no result after {patience:.3g} s", True
        except (EOFError, OSError):
            status = self._process.wait()
            how = signal.strsignal(-status) if status < 0 else f"status {status}"
            problem, has_hung = f"the process ended ({how})", False
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-5:]
        raise Lost(problem, has_hung, last_words)

    def finish(self, patience: float) -> None:
        """Lets the process end by itself, so that a sanitizer or a profiler can report on it."""
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)

    def stop(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # it may be stuck inside the driver
            self._process.wait(5)
        self._pipe.close()
        self._log.close()


def serve(descriptor: str, answer: Callable[[Any], object]) -> None:
    """The other end, which lasts until the pipe closes."""
    with Connection(int(descriptor)) as pipe, suppress(EOFError):
        while True:
            pipe.send(answer(pipe.recv()))
