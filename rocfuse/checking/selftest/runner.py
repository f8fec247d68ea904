"""Running a bundle's cases in a process of their own.

After a kernel's fault, CUDA refuses every later call and HIP may abort. A kernel can also hang.
So a case that gives no result costs its process, and the next case starts a new one.
"""

import signal
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterable
from contextlib import suppress
from multiprocessing import Pipe

from rocfuse.checking.selftest.bundle import Bundle, Entry
from rocfuse.checking.selftest.verdict import Verdict
from rocfuse.processes import child_environment

PATIENCE_SECONDS = 300.0
"""For one case. Most take a few milliseconds, but far longer under a sanitizer."""
WORKER = (sys.executable, "-P", "-m", "rocfuse.checking.selftest.worker")


def run_cases(
    bundle: Bundle, entries: Iterable[Entry], device: str
) -> Generator[Verdict, None, None]:
    worker = None
    try:
        for entry in entries:
            if entry.failure is not None:
                yield Verdict(entry.name, "error", (entry.failure,))
                continue
            worker = worker or _Worker(bundle, device)
            verdict = worker.run(entry)
            if verdict.status == "error":
                worker.stop()
                worker = None
            yield verdict
        if worker is not None:
            worker.finish()
    finally:
        if worker is not None:
            worker.stop()


class _Worker:
    def __init__(self, bundle: Bundle, device: str) -> None:
        self._pipe, far_end = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with far_end:
            self._process = subprocess.Popen(
                [*WORKER, str(far_end.fileno()), bundle.path, device],
                stdin=subprocess.DEVNULL,
                stderr=self._log,
                pass_fds=[far_end.fileno()],
                env=child_environment(),
                start_new_session=True,  # Ctrl-C is for the caller, who then stops the worker
            )

    def run(self, entry: Entry) -> Verdict:
        try:
            self._pipe.send(entry)
            if self._pipe.poll(PATIENCE_SECONDS):
                verdict: Verdict = self._pipe.recv()
                return verdict
            problem = f"no result after {PATIENCE_SECONDS:g} s"
        except (EOFError, OSError):
            status = self._process.wait()
            how = signal.strsignal(-status) if status < 0 else f"status {status}"
            problem = f"the process ended ({how})"
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-5:]
        return Verdict(entry.name, "error", (problem, *last_words))

    def finish(self) -> None:
        """Lets the process end by itself, so that a sanitizer or a profiler can report on it."""
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(PATIENCE_SECONDS)

    def stop(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # it may be stuck inside the driver
            self._process.wait(5)
        self._pipe.close()
        self._log.close()
