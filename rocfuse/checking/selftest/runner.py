"""Running a bundle's cases in a process of their own.

A case that gives no result costs its process, and the next case starts a new one.
"""

import sys
from collections.abc import Generator, Iterable
from pathlib import Path

from rocfuse.checking.selftest.bundle import Bundle, BundledCase
from rocfuse.checking.selftest.verdict import Verdict, judge
from rocfuse.support import processes
from rocfuse.support.errors import Error

PATIENCE_SECONDS = 300.0
"""The limit for one case. Most take a few milliseconds, but far longer under a sanitizer."""
WORKER = (sys.executable, "-P", "-m", "rocfuse.checking.selftest.runner")


def run_cases(
    bundle: Bundle, entries: Iterable[BundledCase], device: str
) -> Generator[Verdict, None, None]:
    worker = None
    try:
        for entry in entries:
            if entry.failure is not None:
                yield Verdict(entry.name, "error", (entry.failure,))
                continue
            worker = worker or processes.Child(WORKER, str(bundle.path), device)
            try:
                verdict: Verdict = worker.ask(entry, PATIENCE_SECONDS)
            except processes.Lost as lost:
                verdict = Verdict(entry.name, "error", (lost.message, *lost.last_words))
            if verdict.status == "error":
                worker.stop()
                worker = None
            yield verdict
        if worker is not None:
            worker.finish(PATIENCE_SECONDS)
    finally:
        if worker is not None:
            worker.stop()


def serve(descriptor: str, path: str, device: str) -> None:
    """Judge cases in the child process."""
    bundle = Bundle(Path(path))

    def answer(entry: BundledCase) -> Verdict:
        try:
            return judge(entry.name, bundle.trial(entry), device)
        except Error as problem:
            return Verdict(entry.name, "error", (problem.message,))

    processes.serve(descriptor, answer)


if __name__ == "__main__":
    serve(*sys.argv[1:])
