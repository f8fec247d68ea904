"""What a command costs, with the processes that it starts."""

import json
import resource
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    cpu_seconds: float
    peak_bytes: int
    """Of the largest process."""


class CommandError(Exception):
    """Holds what the command printed."""


def measured(tool: str, *arguments: object) -> Usage:
    """Run a tool that is installed beside this Python.

    A process inherits its parent's peak memory, so a small one in between does the measuring.
    """
    command = [sys.executable, __file__, Path(sys.executable).with_name(tool), *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise CommandError(done.stderr.strip() or f"{tool} failed without a message")
    return Usage(*json.loads(done.stdout))


if __name__ == "__main__":
    failed = subprocess.run(sys.argv[1:], stdout=sys.stderr).returncode != 0
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(json.dumps([used.ru_utime + used.ru_stime, used.ru_maxrss * 1024]))
    sys.exit(failed)
