"""`rocfuse-opt`: read a module, run passes on it and print it, as `mlir-opt` does."""

import gc
import os
import signal
import sys
from collections.abc import Sequence

from rocfuse.errors import Error

_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000
"""Python's default has the collector go over a large module's ops again and again."""


def main(argv: Sequence[str] | None = None) -> int:
    interruptions = []

    def interrupt(number: int, _: object) -> None:
        interruptions.append(number)
        raise KeyboardInterrupt

    handler, thresholds = signal.signal(signal.SIGINT, interrupt), gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except BaseException:
        # An interruption inside native code comes out as some other exception.
        if interruptions:
            return 128 + signal.SIGINT
        raise
    finally:
        signal.signal(signal.SIGINT, handler)
        gc.set_threshold(*thresholds)


def _run(argv: Sequence[str]) -> int:
    from rocfuse.tools import opt_job  # here, so that Ctrl-C is quiet while MLIR loads

    try:
        return opt_job.run(argv)
    except Error as error:
        print(error.diagnostic("rocfuse-opt"), file=sys.stderr)
        return 1
    except BrokenPipeError:
        # Python flushes standard output once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


if __name__ == "__main__":
    sys.exit(main())
