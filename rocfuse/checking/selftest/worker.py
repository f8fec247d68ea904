"""The process that `runner` starts: it receives cases and sends back verdicts."""

import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from rocfuse.checking.selftest.bundle import Bundle
from rocfuse.checking.selftest.verdict import Verdict, judge
from rocfuse.errors import Error


def serve(descriptor: str, path: str, device: str) -> None:
    bundle = Bundle(Path(path))
    with Connection(int(descriptor)) as pipe, suppress(EOFError):
        while True:
            entry = pipe.recv()
            try:
                verdict = judge(entry.name, bundle.trial(entry), device)
            except Error as problem:
                verdict = Verdict(entry.name, "error", (problem.message,))
            pipe.send(verdict)


if __name__ == "__main__":
    serve(*sys.argv[1:])
