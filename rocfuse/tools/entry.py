"""How both commands end: on bad input, on Ctrl-C and on a closed pipe."""

import gc
import os
import signal
import sys
from collections.abc import Callable

from rocfuse.errors import Error

_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000
"""Python's default has the collector go over a large module's ops again and again."""


def exit_status(tool: str, job: Callable[[], int]) -> int:
    """Runs `job`, which should do its own slow imports so that Ctrl-C is quiet during them too."""
    interruptions = []

    def interrupt(number: int, _: object) -> None:
        interruptions.append(number)
        raise KeyboardInterrupt

    handler, thresholds = signal.signal(signal.SIGINT, interrupt), gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    try:
        return _reporting_errors(tool, job)
    except BaseException:
        # An interruption inside native code comes out as some other exception.
        if interruptions:
            return 128 + signal.SIGINT
        raise
    finally:
        signal.signal(signal.SIGINT, handler)
        gc.set_threshold(*thresholds)


def _reporting_errors(tool: str, job: Callable[[], int]) -> int:
    try:
        status = job()
        sys.stdout.flush()
        return status
    except Error as error:
        print(error.diagnostic(tool), file=sys.stderr)
        return 1
    except MemoryError as problem:
        print(Error(f"not enough memory. {problem}".strip()).diagnostic(tool), file=sys.stderr)
        return 1
    except BrokenPipeError:
        # Python flushes standard output once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
