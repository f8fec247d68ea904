"""Code generation in worker processes.

LLVM aborts on what it cannot compile and holds the GIL while it works, so it is kept out of the
caller's process. Idle workers are kept for the next compile, and end with this process.
"""

import atexit
import os
import pickle
import queue
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from rocfuse.errors import Error
from rocfuse.lowering.jobs import Compiled, Job

_MOST_WORKERS = 16


class _Worker:
    def __init__(self) -> None:
        self.parent = os.getpid()
        self.log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "rocfuse.lowering.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(sys.path),
                "OPENBLAS_NUM_THREADS": "1",
            },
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
            status = self.process.wait()
            return Error(f"code generation stopped with status {status}: {self._complaints()}")
        # LLVM reports some errors, such as a missing library call, and still gives a binary.
        if isinstance(reply, Compiled) and "error" in self._complaints():
            return Error(f"code generation failed: {self._complaints()}")
        return reply

    def _complaints(self) -> str:
        self.log.seek(0)
        return self.log.read().decode(errors="replace").strip()[-2000:]

    @property
    def is_usable(self) -> bool:
        return self.parent == os.getpid() and self.process.poll() is None

    def stop(self) -> None:
        if self.parent == os.getpid():
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(1)
            with suppress(OSError), self.process, self.log:
                self.process.kill()


_idle: queue.LifoQueue[_Worker] = queue.LifoQueue()


def _take() -> _Worker:
    with suppress(queue.Empty):
        while not (worker := _idle.get_nowait()).is_usable:
            worker.stop()
        return worker
    return _Worker()


@atexit.register
def _stop_idle() -> None:
    with suppress(queue.Empty):
        while True:
            _idle.get_nowait().stop()


def _worker_count(jobs: int) -> int:
    return min(jobs, len(os.sched_getaffinity(0)), _MOST_WORKERS)


def warm_up() -> None:
    """Start workers now, so that they load MLIR while the caller is still reading its model."""
    for worker in [_take() for _ in range(_worker_count(2))]:
        _idle.put(worker)


def run_jobs(jobs: Sequence[Job]) -> list[Compiled | Error]:
    """The results in order, a failed job's being its Error."""
    busy: set[_Worker] = set()

    def run(job: Job) -> Compiled | Error:
        busy.add(worker := _take())
        reply = worker.run(job)
        busy.discard(worker)
        _idle.put(worker)
        return reply

    threads = ThreadPoolExecutor(max(1, _worker_count(len(jobs))))
    try:
        return list(threads.map(run, jobs))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(busy):
            worker.process.kill()
