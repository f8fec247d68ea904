"""Sharing a time budget among kernels, and showing how far the search has come."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from rocfuse.support.errors import Error
from rocfuse.support.progress import Progress
from rocfuse.tuning.candidates import Candidate, Search, Subject

_FEWEST_TAKEN = 2
"""A kernel gets these even past its share of the budget: a default alone decides nothing."""


class Pace(ExitStack):
    """The budget counts from now. What has been started is given up when the block ends."""

    def __init__(self, budget: float | None, progress: Progress) -> None:
        super().__init__()
        self.kernels = 0
        """The number of kernels that share the budget."""
        self._progress = progress
        self._deadline = time.monotonic() + (math.inf if budget is None else budget)

    def __enter__(self) -> "Pace":
        self.ran_out, self._begun, self._is_shared = False, 0, True
        return self

    def is_over(self) -> bool:
        return time.monotonic() >= self._deadline

    def go_round_again(self) -> bool:
        """Whether time is left for the kernels that were cut short, to take in turn."""
        if self.is_over() or not self.ran_out:
            return False
        self.ran_out, self._begun, self._is_shared = False, 0, False
        return True

    def started(self, subject: Subject, start: Callable[[Subject], Search]) -> Search:
        if self.is_over():
            self.ran_out = True
            return Search(subject, deque())
        self.callback((search := start(subject)).abandon)
        return search

    def candidates(self, search: Search) -> Iterator[Candidate]:
        """Yield as many as the kernel has time for. Time that is left goes to later kernels."""
        sharers = max(1, self.kernels - self._begun) if self._is_shared else 1
        share = (self._deadline - time.monotonic()) / sharers
        end, total = time.monotonic() + share, len(search.pending)
        self._begun += 1
        for taken in range(total):
            self._progress(f"Candidate {taken + 1}/{total}", self._begun - 1, self.kernels)
            left = (self._deadline if taken < _FEWEST_TAKEN else end) - time.monotonic()
            if left <= 0 or (candidate := _awaited(search, left)) is None:
                self.ran_out = True
                search.abandon()
                return
            yield candidate


def _awaited(search: Search, seconds: float) -> Candidate | None:
    try:
        candidate = search.pending[0].result(None if seconds == math.inf else min(seconds, 1e6))
    except TimeoutError:
        return None
    except Error:
        raise
    except Exception as problem:  # each kind of executor has failures of its own
        raise Error(f"the executor could not build a candidate: {problem!r}") from problem
    search.pending.popleft()
    return candidate
