"""Running a bundle's cases in a process of their own.

A case that gives no result costs its process, and the next case starts a new one.
"""

import sys
from collections.abc import Generator, Iterable

from rocfuse.checking.selftest.bundle import Bundle, BundledCase
from rocfuse.checking.selftest.verdict import Verdict
from rocfuse.support.processes import Child, Lost

PATIENCE_SECONDS = 300.0
"""The limit for one case. Most take a few milliseconds, but far longer under a sanitizer."""
WORKER = (sys.executable, "-P", "-m", "rocfuse.checking.selftest.worker")


def run_cases(
    bundle: Bundle, entries: Iterable[BundledCase], device: str
) -> Generator[Verdict, None, None]:
    worker = None
    try:
        for entry in entries:
            if entry.failure is not None:
                yield Verdict(entry.name, "error", (entry.failure,))
                continue
            worker = worker or Child(WORKER, str(bundle.path), device)
            try:
                verdict: Verdict = worker.ask(entry, PATIENCE_SECONDS)
            except Lost as lost:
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
