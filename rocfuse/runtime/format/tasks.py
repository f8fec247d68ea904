"""What a persistent kernel is passed. A *task* is one tile of one phase."""

import enum


class Field(enum.IntEnum):
    """The i32s of a task."""

    KIND = 0
    """The position of its kernel among the phases. It is -1 in the entry after the last task."""
    TILE = 1
    NUMBER = 2
    VALUES = 3
    """Where the arguments of its phase start among the values."""
    WAITS = 4
    """Where its waits start among the values. A wait has a counter below a count, as two i32s."""
    WAIT_COUNT = 5
    PHASE_COUNTER = 6
    GROUP_COUNTER = 7
    """It raises these two counters when it is done, unless they are `NO_COUNTER`."""


class Moment(enum.IntEnum):
    """The readings of the clock that a timed launch keeps for each task."""

    CLAIMED = 0
    WOKEN = 1
    DONE = 2


class Argument(enum.IntEnum):
    """The kernel's own arguments. The addresses of the `passed` buffers follow them, as i64."""

    TASKS = 0
    VALUES = 1
    MEMORY = 2
    """A null pointer, to which the kernel adds addresses."""
    ROWS = 3
    """Room for each workgroup to list the passed addresses, so that it can look them up."""
    LOG = 4
    COUNTERS = 5
    NULL = 6
    """A null pointer again, for flags and faults."""
    TASK_COUNT = 7
    COUNTER_COUNT = 8
    WORKGROUPS = 9
    IS_TIMED = 10


TICKETS, LEAVERS = 0, 1
"""The first two counters count the tasks that are claimed, and the workgroups that have ended."""
NO_COUNTER = -1
FLAGS_TO_A_COUNTER = 32
"""Each counter has a cache line of its own."""
