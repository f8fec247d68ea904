"""Native code that is tried in another process, by a caller that has threads and cannot fork."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rocfuse.support import isolation

STAT = Path("/proc/self/stat").read_bytes


def attempt(action):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(isolation.attempt, action).result()


def server():
    """The parent of the process that an attempt runs in."""
    return int(attempt(STAT).rpartition(b")")[2].split()[1])


def test_one_server_outlives_the_attempts_that_crash():
    first = server()
    with pytest.raises(isolation.Crashed):
        attempt(os.abort)
    assert server() == first != os.getpid()


def test_a_server_that_has_died_is_replaced():
    os.kill(first := server(), signal.SIGKILL)
    os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
    assert server() != first
