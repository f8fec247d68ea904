"""The base of all schedules, and ways to deal out work to threads."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rocfuse.elements.index import Index, Mask, Var, mask_of
from rocfuse.elements.position import unflatten
from rocfuse.lowering.analysis.access import ceil_div, largest_divisor
from rocfuse.lowering.analysis.formulas import Formulas
from rocfuse.lowering.emit.kernel import Kernel, Workspace
from rocfuse.lowering.emit.memory import LoadPolicy
from rocfuse.lowering.emit.thread import Thread
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import MOST_THREADS, Architecture
from rocfuse.types.extents.symbolic import possibly


class Schedule(ABC):
    """The base of all schedules. The constructor raises Error if the config does not suit."""

    formulas: Formulas
    threads: int
    workspace = Workspace()
    loads = LoadPolicy()
    follow_up: "Schedule | None" = None
    """A second kernel, which then writes the results in this one's place."""
    cooperative = False
    """Whether workgroups wait for each other, and so must all be on the GPU at once."""
    traffic: tuple[int, int] | None = None
    """The bytes that one launch reads and writes, where it covers only part of the formulas."""
    used_partial_bytes: int | None = None
    """The bytes of partial sums that it writes and reads, if not all that it has room for."""

    @abstractmethod
    def emit(self, kernel: Kernel) -> None: ...


def thread_count(waves: int, architecture: Architecture) -> int:
    threads = waves * architecture.wave_size
    if threads > MOST_THREADS:
        raise Error(
            f"{waves} waves are {threads} threads on {architecture.name}; "
            f"the most is {MOST_THREADS}"
        )
    return threads


@dataclass(frozen=True)
class Share:
    """One of a thread's parts of a tile. A thread with no part repeats one, and `mine` fails."""

    number: Index
    mine: Mask


def shares(thread: Thread, parts: int) -> list[Share]:
    """Deal out `parts` to the threads in turn, and list this thread's."""
    return [share_of(thread, parts, turn) for turn in range(ceil_div(parts, thread.threads))]


@contextmanager
def shares_in_turns(thread: Thread, parts: int, most: int) -> Iterator[list[Share]]:
    """Loop over this thread's shares of `parts`, at most `most` at a time."""
    turns = ceil_div(parts, thread.threads)
    together = largest_divisor(turns, most)
    with thread.repeat(turns // together) as batch:
        yield [share_of(thread, parts, batch * together + n) for n in range(together)]


def share_of(thread: Thread, parts: int, turn: Index | int) -> Share:
    number = thread.id + turn * thread.threads
    return Share(number % parts, mask_of(parts - 1 - number))


def spread_over(variables: Sequence[Var], index: Index) -> dict[Var, Index]:
    """Values for `variables` as `index` counts through their combinations, or past them."""
    extents = [var.extent for var in variables]
    places = (
        unflatten(index, extents)
        if any(possibly(n > 1) for n in extents)
        else [index] * len(extents)
    )
    return dict(zip(variables, places))
