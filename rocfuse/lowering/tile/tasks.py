"""Code that is yet to be emitted, so that a loop can choose where each piece of it goes."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

from rocfuse.lowering.analysis.access import ceil_div

Item = TypeVar("Item")
Task = Callable[[], None]


def dealt(items: Sequence[Item], hands: int) -> list[Sequence[Item]]:
    """Split `items` evenly and in order. The first hand is empty only if all are."""
    ends = [ceil_div(n * len(items), hands) for n in range(hands + 1)]
    return [items[start:end] for start, end in itertools.pairwise(ends)]


def run_all(tasks: Sequence[Task]) -> None:
    for task in tasks:
        task()
