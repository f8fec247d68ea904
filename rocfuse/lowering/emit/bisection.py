"""Binary searches. Several run side by side, so that their loads overlap."""

from collections.abc import Callable, Sequence

from rocfuse.elements.index import ZERO, Index
from rocfuse.elements.value import Value, select
from rocfuse.lowering.emit.thread import Thread


def bisect(
    thread: Thread,
    lengths: Sequence[Value],
    steps: Index | int,
    holds: Callable[[int, Value, Value], Value],
) -> list[Value]:
    """For each search, how many of its places meet a condition that never holds once it has failed.

    Each length is below `2**steps`. `holds(search, place, is_inside)` tests one place. Unless
    `is_inside`, that place is past the end and must not be read, and the answer is ignored.
    """

    def narrow_down(step: Index, counts: list[Value]) -> list[Value]:
        one = lengths[0].like(1)
        stride = one << thread.number(ZERO + steps - 1 - step, one.dtype)
        probes = [count + stride for count in counts]
        inside = [probe <= length for probe, length in zip(probes, lengths)]
        found = [holds(n, probe - 1, inside[n]) & inside[n] for n, probe in enumerate(probes)]
        return list(map(select, found, probes, counts))

    zeros = [length.like(0) for length in lengths]
    return thread.loop(steps, zeros, narrow_down, may_unroll=False)
