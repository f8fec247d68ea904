"""How both commands end: on bad input, on a signal and on a closed pipe."""

import atexit
import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable

from rocfuse.support.errors import Error, memory_errors
from rocfuse.support.processes import collect_rarely


def exit_status(tool: str, job: Callable[[], int]) -> int:
    """Runs `job`, which should do its own slow imports so that Ctrl-C is quiet during them too."""
    interruptions = []

    def interrupt(number: int, _: object) -> None:
        interruptions.append(number)
        raise KeyboardInterrupt

    # Under nohup, a hang-up is ignored and must stay so.
    ends = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, *ends)}
    thresholds = gc.get_threshold()
    collect_rarely()
    atexit.register(gc.freeze)  # or the process goes over all that it holds once more as it ends
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _warn(tool, message)
            return _reporting_errors(tool, job)
    except BaseException:
        # An interruption inside native code comes out as some other exception.
        if interruptions:
            return 128 + interruptions[0]
        raise
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        gc.set_threshold(*thresholds)


def _warn(tool: str, message: object) -> None:
    print(f"{tool}: warning: {message}", file=sys.stderr)


def _reporting_errors(tool: str, job: Callable[[], int]) -> int:
    try:
        with memory_errors():
            status = job()
        sys.stdout.flush()
        return status
    except Error as error:
        print(error.diagnostic(tool), file=sys.stderr)
        return 1
    except BrokenPipeError:
        # Python flushes standard output once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
