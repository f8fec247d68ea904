"""Code generation in worker processes.

LLVM aborts on what it cannot compile and holds the GIL while it works, so it is kept out of the
caller's process. Idle workers are kept for the next compile, and end with this process.
"""

import atexit
import os
import pickle
import queue
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from rocfuse.errors import Error
from rocfuse.lowering.jobs import Compiled, Job
from rocfuse.processes import child_environment

_MOST_WORKERS = 16
_ERROR = re.compile(r"\berror:", re.IGNORECASE)


class _Worker:
    def __init__(self) -> None:
        self.parent = os.getpid()
        self.log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        # Made here, since a worker that aborts or is killed cannot clear up after itself.
        self.scratch = tempfile.mkdtemp(prefix="rocfuse-")
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "rocfuse.lowering.worker", self.scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=child_environment(OPENBLAS_NUM_THREADS="1", TMPDIR=self.scratch),
            start_new_session=True,  # Ctrl-C is for the caller, who then stops the workers
        )

    def run(self, job: Job) -> Compiled | Error:
        assert self.process.stdin and self.process.stdout
        self.log.seek(0)
        self.log.truncate()
        try:
            pickle.dump(job, self.process.stdin)
            self.process.stdin.flush()
            reply: Compiled | Error = pickle.load(self.process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(5)  # for its last words
            status, complaints = self.process.returncode, self._complaints()
            self.stop()
            return Error(f"code generation stopped with status {status}: {complaints[-2000:]}")
        # LLVM reports some errors, such as a missing library call, and still gives a binary.
        if isinstance(reply, Compiled) and _ERROR.search(complaints := self._complaints()):
            return Error(f"code generation failed: {complaints[-2000:]}")
        return reply

    def _complaints(self) -> str:
        self.log.seek(0)
        return self.log.read().decode(errors="replace").strip()

    @property
    def is_usable(self) -> bool:
        return self.parent == os.getpid() and self.process.poll() is None

    def kill(self) -> None:
        """With any linker that it has started."""
        if self.is_usable:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def stop(self) -> None:
        if self.parent == os.getpid() and not self.log.closed:
            with suppress(OSError), self.process, self.log:
                self.kill()
            self.process.wait()
            shutil.rmtree(self.scratch, ignore_errors=True)


_idle: queue.LifoQueue[_Worker] = queue.LifoQueue()


def _take() -> _Worker:
    with suppress(queue.Empty):
        while not (worker := _idle.get_nowait()).is_usable:
            worker.stop()
        return worker
    try:
        return _Worker()
    except OSError as problem:
        raise Error(f"cannot start a code generation process: {problem}") from None


@atexit.register
def _stop_idle() -> None:
    with suppress(queue.Empty):
        while True:
            _idle.get_nowait().stop()


def _worker_count(jobs: int) -> int:
    return min(jobs, len(os.sched_getaffinity(0)), _MOST_WORKERS)


def warm_up() -> None:
    """Start workers now, so that they load MLIR while the caller is still reading its model."""
    with ExitStack() as taken:
        for _ in range(_worker_count(2)):
            taken.callback(_idle.put, _take())


def run_jobs(jobs: Sequence[Job]) -> list[Compiled | Error]:
    """The results in order, a failed job's being its Error."""
    busy: set[_Worker] = set()
    abandoned = threading.Event()

    def run(job: Job) -> Compiled | Error:
        busy.add(worker := _take())
        if abandoned.is_set():
            worker.kill()
        reply = worker.run(job)
        busy.discard(worker)
        _idle.put(worker)
        return reply

    threads = ThreadPoolExecutor(max(1, _worker_count(len(jobs))))
    try:
        return list(threads.map(run, jobs))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        abandoned.set()
        for worker in list(busy):
            worker.kill()
        threads.shutdown()
