"""Code generation in worker processes.

LLVM aborts on what it cannot compile and holds the GIL while it works, so it is kept out of the
caller's process. Idle workers are kept for the next compile, and end with this process.
"""

from __future__ import annotations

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
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rocfuse.lowering.codegen import toolchain
from rocfuse.support.errors import Error
from rocfuse.support.processes import child_environment

if TYPE_CHECKING:  # the first workers start before this process imports MLIR
    from rocfuse.lowering.codegen.jobs import Compiled, Job

_MOST_WORKERS = 8
"""The limit for one call. Each takes about 45 MB, of the 500 that a compile may add to weights."""
_ERROR = re.compile(r"\berror:", re.IGNORECASE)


def _chosen_rocm() -> Path:
    """A worker keeps the toolchain that it started with, but the cache's keys name today's."""
    return toolchain.users_rocm()[0]


class _Worker:
    def __init__(self) -> None:
        self.parent = os.getpid()
        self.rocm = _chosen_rocm()
        self.log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        # Made here, since a worker that aborts or is killed cannot clear up after itself.
        self.scratch = tempfile.mkdtemp(prefix="rocfuse-")
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "rocfuse.lowering.codegen.worker", self.scratch],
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
        if not isinstance(reply, Error) and _ERROR.search(complaints := self._complaints()):
            return Error(f"code generation failed: {complaints[-2000:]}")
        return reply

    def _complaints(self) -> str:
        self.log.seek(0)
        return self.log.read().decode(errors="replace").strip()

    @property
    def is_usable(self) -> bool:
        return self.parent == os.getpid() and self.process.poll() is None

    def kill(self) -> None:
        """Kill the worker and any linker that it has started."""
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
        while not (worker := _idle.get_nowait()).is_usable or worker.rocm != _chosen_rocm():
            worker.stop()
        return worker
    try:
        return _Worker()
    except OSError as problem:
        raise Error(f"cannot start a code generation process: {problem}") from None


def _give_back(worker: _Worker) -> None:
    """Compiles in several threads may have started more than is worth keeping."""
    if _idle.qsize() < len(os.sched_getaffinity(0)):
        _idle.put(worker)
    else:
        worker.stop()


@atexit.register
def _stop_idle() -> None:
    with suppress(queue.Empty):
        while True:
            _idle.get_nowait().stop()


def _worker_count(jobs: int) -> int:
    return min(jobs, len(os.sched_getaffinity(0)), _MOST_WORKERS)


def warm_up(jobs: int) -> None:
    """Start workers for so many jobs now, so that they load MLIR while the caller makes those."""
    with ExitStack() as taken:
        for _ in range(_worker_count(jobs)):
            taken.callback(_give_back, _take())


def run_jobs(
    jobs: Sequence[Job], on_reply: Callable[[int, Compiled | Error], None] | None = None
) -> list[Compiled | Error]:
    """The results in order, a failed job's being its Error.

    `on_reply` is given each job's number and result as soon as that is ready, in this thread.
    """
    busy: set[_Worker] = set()
    abandoned = threading.Event()

    def run(job: Job) -> Compiled | Error:
        busy.add(worker := _take())
        if abandoned.is_set():
            worker.kill()
        reply = worker.run(job)
        busy.discard(worker)
        _give_back(worker)
        return reply

    threads = ThreadPoolExecutor(max(1, _worker_count(len(jobs))))
    try:
        numbers = {threads.submit(run, job): number for number, job in enumerate(jobs)}
        for future in as_completed(numbers):
            reply = future.result()
            if on_reply is not None:
                on_reply(numbers[future], reply)
        return [future.result() for future in numbers]
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        abandoned.set()
        for worker in list(busy):
            worker.kill()
        threads.shutdown()
