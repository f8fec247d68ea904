"""What a command costs, with the processes that it starts."""

import json
import re
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    cpu_seconds: float
    peak_bytes: int
    """Of the largest process."""
    wall_seconds: float


class CommandError(Exception):
    """Holds what the command printed."""


def measured(tool: str, *arguments: object) -> Usage:
    """Run a tool that is installed beside this Python.

    A process inherits its parent's peak memory, so a small one in between does the measuring.
    """
    command = [sys.executable, __file__, *_command(tool, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise CommandError(done.stderr.strip() or f"{tool} failed without a message")
    return Usage(*json.loads(done.stdout))


def peak_of_all(tool: str, *arguments: object) -> int:
    """Bytes in all of a tool's processes at once, a shared page counting once.

    Looking takes time from them, so this is a run of its own.
    """
    peak = 0
    with subprocess.Popen(_command(tool, arguments), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, sum(map(_share, set(_summaries(process.pid)))))
            time.sleep(0.01)
    if process.returncode:
        raise CommandError(f"{tool} failed")
    return peak


def _command(tool: str, arguments: tuple[object, ...]) -> list[str]:
    return list(map(str, [Path(sys.executable).with_name(tool), *arguments]))


def _summaries(pid: int) -> Iterator[str]:
    """Of the memory of a process and its descendants. After vfork, two have the very same."""
    with suppress(OSError):  # it has just ended
        yield Path(f"/proc/{pid}/smaps_rollup").read_text()
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                yield from _summaries(int(child))


def _share(summary: str) -> int:
    """The proportional set size."""
    found = re.search(r"Pss: +(\d+) kB", summary)
    return int(found[1]) * 1024 if found else 0


if __name__ == "__main__":
    start = time.perf_counter()
    failed = subprocess.run(sys.argv[1:], stdout=sys.stderr).returncode != 0
    wall, used = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    print(json.dumps([used.ru_utime + used.ru_stime, used.ru_maxrss * 1024, wall]))
    sys.exit(failed)
