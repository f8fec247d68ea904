"""Child processes that answer requests, for work that may abort or hang.

LLVM aborts on what it cannot compile. After a kernel's fault, CUDA refuses every later call and
HIP may abort. A kernel can also hang.
"""

import atexit
import gc
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Generic, TypeVar

from rocfuse.support.errors import Error

_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000
_SECONDS_TO_END = 5

_Child = TypeVar("_Child", bound="Child")
_Request = TypeVar("_Request")
_Answer = TypeVar("_Answer")


class Lost(Error):
    """The process gave no answer."""

    def __init__(self, message: str, has_hung: bool, last_words: Sequence[str]) -> None:
        super().__init__(message)
        self.has_hung, self.last_words = has_hung, last_words


class Child:
    """Runs `command`, followed by a descriptor for `serve` and then by `arguments`."""

    def __init__(self, command: Sequence[str], *arguments: str, **environment: str) -> None:
        self._parent = os.getpid()
        self._pipe, far_end = Pipe()
        self.log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        with far_end:
            self.process = subprocess.Popen(
                [*command, str(far_end.fileno()), *arguments],
                stdin=subprocess.DEVNULL,
                stderr=self.log,
                pass_fds=[far_end.fileno()],
                env=child_environment(**environment),
                start_new_session=True,  # Ctrl-C is for the caller, who then stops the process
            )

    @property
    def is_ours(self) -> bool:
        """A forked copy of the caller must leave the caller's children alone."""
        return self._parent == os.getpid()

    @property
    def is_running(self) -> bool:
        return self.is_ours and self.process.poll() is None

    @property
    def is_usable(self) -> bool:
        """Whether a pool may lend it again."""
        return self.is_running

    def ask(self, request: object, patience: float | None = None) -> Any:
        try:
            self._pipe.send(request)
            if self._pipe.poll(patience):
                return self._pipe.recv()
            problem, has_hung = f"no result after {patience:.3g} s", True
        except (EOFError, OSError):
            self.finish(_SECONDS_TO_END)  # for its last words
            status = self.process.returncode
            how = signal.strsignal(-status) if status and status < 0 else f"status {status}"
            problem, has_hung = f"the process ended ({how})", False
        raise Lost(problem, has_hung, self.complaints().splitlines()[-5:])

    def complaints(self) -> str:
        self.log.seek(0)
        return self.log.read().decode(errors="replace").strip()

    def finish(self, patience: float) -> None:
        """Let the process end by itself, so that a sanitizer or a profiler can report on it."""
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)

    def kill(self) -> None:
        """Kill the process and any that it has started, such as a linker."""
        if self.is_running:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def stop(self) -> None:
        if self.is_ours:
            self.kill()
            self.finish(_SECONDS_TO_END)  # it may be stuck inside a driver
            self.log.close()


class Pool(Generic[_Child]):
    """Keeps idle children until this process ends, since they are slow to start."""

    def __init__(self, start: Callable[[], _Child]) -> None:
        self._start = start
        self._idle: queue.LifoQueue[_Child] = queue.LifoQueue()
        atexit.register(self._stop_idle)

    @contextmanager
    def borrowed(self) -> Iterator[_Child]:
        """Lend a child. It is stopped if the block fails, as it may be in mid-answer."""
        child = self._take()
        try:
            yield child
        except BaseException:
            child.stop()
            raise
        # Callers in several threads may have started more than is worth keeping.
        if self._idle.qsize() < len(os.sched_getaffinity(0)):
            self._idle.put(child)
        else:
            child.stop()

    def map(
        self,
        work: Callable[[_Child, _Request], _Answer],
        requests: Sequence[_Request],
        children: int,
        on_answer: Callable[[int, _Answer], None],
    ) -> list[_Answer]:
        """Share the requests among so many children. Ctrl-C or an exception kills those at work.

        `on_answer` is given each request's number and answer when that is ready, in this thread.
        """
        busy: set[_Child] = set()
        abandoned = threading.Event()

        def run(request: _Request) -> _Answer:
            with self.borrowed() as child:
                busy.add(child)
                if abandoned.is_set():
                    child.kill()
                answer = work(child, request)
                busy.discard(child)
                return answer

        threads = ThreadPoolExecutor(max(1, children))
        try:
            numbers = {threads.submit(run, x): number for number, x in enumerate(requests)}
            for future in as_completed(numbers):
                on_answer(numbers[future], future.result())
            return [future.result() for future in numbers]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            abandoned.set()
            for child in list(busy):
                child.kill()
            threads.shutdown()

    def _take(self) -> _Child:
        with suppress(queue.Empty):
            while not (child := self._idle.get_nowait()).is_usable:
                child.stop()
            return child
        return self._start()

    def _stop_idle(self) -> None:
        with suppress(queue.Empty):
            while True:
                self._idle.get_nowait().stop()


def serve(descriptor: str, answer: Callable[[Any], object]) -> None:
    """Answer requests in the child until the pipe closes. An Error is sent as the answer."""
    os.set_inheritable(int(descriptor), False)  # or a linker would keep the pipe open
    with Connection(int(descriptor)) as pipe, suppress(EOFError):
        while True:
            request = pipe.recv()
            try:
                pipe.send(answer(request))
            except Error as problem:
                pipe.send(problem)


def child_environment(**settings: str) -> dict[str, str]:
    """The child imports what this process does, even if rocfuse is only on `sys.path`."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **settings}


def collect_rarely() -> None:
    """Collect less often. By default, the collector scans a large module's ops again and again."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
