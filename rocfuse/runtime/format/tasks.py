"""What a persistent kernel is passed. It has a workgroup for each *task*: one tile of one phase."""

import enum


class Field(enum.IntEnum):
    """The first i32s of a task. The arguments of its phase follow them, as i64.

    For a `passed` buffer it has that one's number, which is smaller than any address.
    """

    KIND = 0
    """The position of its kernel among the phases. The kind after those clears the counters."""
    TILE = 1
    THREADS = 2
    """Any further waves of its workgroup end at once."""
    FIRST_WAIT = 3
    """Its waits follow each other. Each is an i64 with a counter below the count to wait for."""
    WAIT_COUNT = 4
    IDLE_WAITS = 5
    """How many it makes if it turns out to have no work."""
    PHASE_COUNTER = 6
    GROUP_COUNTER = 7
    """It raises these two counters when it is done, unless they are `NO_COUNTER`."""


MOST_ARGUMENTS = 28


def task_words(arguments: int) -> int:
    """The i32s in a task that has room for so many arguments. They make whole vectors."""
    return len(Field) + 2 * (arguments + arguments % 2)


class Moment(enum.IntEnum):
    """The readings of the clock that a timed launch logs for each task."""

    CLAIMED = 0
    WOKEN = 1
    DONE = 2


class Argument(enum.IntEnum):
    """The kernel's own arguments. The addresses of the `passed` buffers follow them, as i64."""

    TASKS = 0
    WAITS = 1
    MEMORY = 2
    """A null pointer, to which the kernel adds addresses."""
    LOG = 3
    COUNTERS = 4
    NULL = 5
    """A null pointer again, for flags and faults."""
    COUNTER_COUNT = 6
    IS_TIMED = 7


TICKETS = 0
"""The first counter counts the tasks that have been claimed."""
NO_COUNTER = -1
FLAGS_TO_A_COUNTER = 32
"""Each counter has a cache line of its own."""
MOST_TASKS = 2**20
