"""The process that `runner` starts: it receives cases and sends back verdicts."""

import sys
from pathlib import Path

from rocfuse.checking.selftest.bundle import Bundle, BundledCase
from rocfuse.checking.selftest.verdict import Verdict, judge
from rocfuse.support import processes
from rocfuse.support.errors import Error


def serve(descriptor: str, path: str, device: str) -> None:
    bundle = Bundle(Path(path))

    def answer(entry: BundledCase) -> Verdict:
        try:
            return judge(entry.name, bundle.trial(entry), device)
        except Error as problem:
            return Verdict(entry.name, "error", (problem.message,))

    processes.serve(descriptor, answer)


if __name__ == "__main__":
    serve(*sys.argv[1:])
