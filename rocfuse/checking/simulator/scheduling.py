"""The order in which a launch's workgroups run, and taking turns among those that wait."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from rocfuse.checking.simulator.atomics import CounterBuffer
from rocfuse.checking.simulator.batch import Batch, coordinates
from rocfuse.checking.simulator.code import Code
from rocfuse.checking.simulator.faults import SimulationFault, Violation
from rocfuse.checking.simulator.pointers import Pointer
from rocfuse.checking.simulator.waiting import Stall
from rocfuse.support.errors import Error

Order = Literal["forward", "reversed"] | int
"""An integer is the seed of a shuffle."""

MOST_IDLE_ROUNDS = 256


def in_order(ids: Sequence[int], order: Order) -> Sequence[int]:
    if order == "forward":
        return ids
    if order == "reversed":
        return ids[::-1]
    if not isinstance(order, int) or order < 0:
        raise Error(f'the order must be "forward", "reversed" or a seed from 0, not {order!r}')
    return [ids[i] for i in np.random.default_rng(order).permutation(len(ids))]


def run_together(
    kernel: str,
    code: Code,
    batches: Iterator[Batch],
    arguments: list[Any],
    at_once: int,
    order: Order,
) -> None:
    """Run `at_once` batches in turns, each until it stalls. When one ends, the next one starts."""
    pointed = (argument.memory for argument in arguments if isinstance(argument, Pointer))
    flags = [memory for memory in pointed if isinstance(memory, CounterBuffer)]
    shuffle = None if isinstance(order, str) else np.random.default_rng(order)
    runs: dict[Batch, Iterator[SimulationFault]] = {}
    upcoming, changes, idle_rounds = next(batches, None), 0, 0
    while runs or upcoming:
        while upcoming and len(runs) < at_once:
            runs[upcoming] = _run(kernel, code, upcoming, arguments)
            upcoming = next(batches, None)
        turns = list(runs)
        turns = turns if shuffle is None else [turns[n] for n in shuffle.permutation(len(turns))]
        stalled = {batch: fault for batch in turns if (fault := next(runs[batch], None))}
        before, changes = changes, sum(buffer.changes for buffer in flags)
        idle_rounds = idle_rounds + 1 if changes == before and len(stalled) == len(runs) else 0
        if idle_rounds > MOST_IDLE_ROUNDS:
            raise stalled[next(iter(runs))]
        runs = {batch: run for batch, run in runs.items() if batch in stalled}


def _run(kernel: str, code: Code, batch: Batch, arguments: list[Any]) -> Iterator[SimulationFault]:
    """Run a batch. At each stall, yield the fault to raise if the stall never ends."""
    registers = [batch, *arguments, *code.registers[1 + len(arguments) :]]
    closures, position, end = code.closures, 0, len(code.closures)
    while position < end:
        try:
            while position < end:
                position = closures[position](registers) or position + 1
        except Violation as violation:
            workgroup = coordinates(int(batch.workgroups[violation.group]), batch.grid)
            wave, lane = divmod(violation.thread, batch.chip.wave_size)
            fault = SimulationFault(
                f"kernel '{kernel}': {code.origins[position]}, workgroup {workgroup}, "
                f"thread {violation.thread} (wave {wave}, lane {lane}): {violation.problem}"
            )
            fault.workgroup = int(batch.workgroups[violation.group])
            if not isinstance(violation, Stall):
                raise fault from None
            yield fault
            position += 1
    for number in batch.workgroups.tolist():
        batch.ordering.end(number)
