"""Code generation in worker processes.

LLVM aborts on what it cannot compile and holds the GIL while it works, so it is kept out of the
caller's process.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from rocfuse.lowering.codegen import toolchain
from rocfuse.support.errors import Error
from rocfuse.support.processes import Child, Lost, Pool

if TYPE_CHECKING:  # the first workers start before this process imports MLIR
    from rocfuse.lowering.codegen.jobs import Compiled, Job

_MOST_WORKERS = 8
"""The most workers for one call. Each takes about 45 MB of a compile's 500 MB allowance."""
_ERROR = re.compile(r"\berror:", re.IGNORECASE)
_COMMAND = (sys.executable, "-P", "-m", "rocfuse.lowering.codegen.worker")


class _Worker(Child):
    def __init__(self) -> None:
        self.rocm = toolchain.users_rocm()[0]
        try:
            # Made here, since a worker that aborts or is killed cannot clear up after itself.
            self.scratch = tempfile.mkdtemp(prefix="rocfuse-")
            super().__init__(_COMMAND, self.scratch, OPENBLAS_NUM_THREADS="1", TMPDIR=self.scratch)
        except OSError as problem:
            raise Error(f"cannot start a code generation process: {problem}") from None

    @property
    def is_usable(self) -> bool:
        """A worker keeps the toolchain that it started with, but the cache's keys name today's."""
        return self.is_running and self.rocm == toolchain.users_rocm()[0]

    def run(self, job: Job) -> Compiled | Error:
        self.log.seek(0)
        self.log.truncate()
        try:
            reply: Compiled | Error = self.ask(job)
        except Lost:
            status, complaints = self.process.returncode, self.complaints()
            self.stop()
            return Error(f"code generation stopped with status {status}: {complaints[-2000:]}")
        # LLVM reports some errors, such as a missing library call, and still gives a binary.
        if not isinstance(reply, Error) and _ERROR.search(complaints := self.complaints()):
            return Error(f"code generation failed: {complaints[-2000:]}")
        return reply

    def stop(self) -> None:
        super().stop()
        if self.is_ours:
            shutil.rmtree(self.scratch, ignore_errors=True)


_workers = Pool(_Worker)


def _worker_count(jobs: int) -> int:
    return min(jobs, len(os.sched_getaffinity(0)), _MOST_WORKERS)


def warm_up(jobs: int) -> None:
    """Start workers for so many jobs now, so that they load MLIR while the caller makes those."""
    with ExitStack() as taken:
        for _ in range(_worker_count(jobs)):
            taken.enter_context(_workers.borrowed())


def run_jobs(
    jobs: Sequence[Job], on_reply: Callable[[int, Compiled | Error], None] = lambda *_: None
) -> list[Compiled | Error]:
    """Return the results in order. A failed job's result is its Error."""
    return _workers.map(_Worker.run, jobs, _worker_count(len(jobs)), on_reply)
