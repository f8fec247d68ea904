"""A kernel as a flat list of closures over a list of registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from rocfuse.checking.simulator.semantics import Function

Registers = list[Any]
Closure = Callable[[Registers], int | None]
"""Returns where to go next, if not to the following closure."""

BATCH = 0
"""The number of the value, and of the register, that is the running Batch."""


@dataclass
class Step:
    """`results = function(*operands)`, on values known by number."""

    function: Function
    operands: Sequence[int]
    results: Sequence[int] = ()
    origin: str = ""
    """The op, for a fault's message."""
    otherwise: int | None = None
    """Makes the step a test: the position to jump to if the function returns false."""


@dataclass
class Listing:
    """Steps as the translator emits them. Each value is set by one step, or before the first."""

    steps: list[Step] = field(default_factory=list)
    presets: dict[int, Any] = field(default_factory=dict)
    """The batch, then the kernel's arguments, then constants."""


@dataclass(frozen=True)
class Code:
    closures: list[Closure]
    origins: list[str]
    registers: Registers
    """To be copied for each batch, and to have the batch and the arguments put first."""


def link(listing: Listing) -> Code:
    """Give values registers. Reusing one frees the dead array in it while that is still cached."""
    register = {value: position for position, value in enumerate(listing.presets)}
    registers = list(listing.presets.values())
    free: list[int] = []
    closures = []
    for step, dying in zip(listing.steps, _deaths(listing.steps)):
        operands = [register[value] for value in step.operands]
        free += [register[value] for value in dying if value not in step.results]
        for value in step.results:
            if not free:
                free.append(len(registers))
                registers.append(None)
            register[value] = free.pop()
        free += [register[value] for value in step.results if value in dying]
        closures.append(_close(step, operands, [register[value] for value in step.results]))
    return Code(closures, [step.origin for step in listing.steps], registers)


def _deaths(steps: list[Step]) -> list[list[int]]:
    """For each step, the values that are not needed after it."""
    born: dict[int, int] = {}
    last_use: dict[int, int] = {}
    for position, step in enumerate(steps):
        for value in step.operands:
            if value in born:
                last_use[value] = position
        for value in step.results:
            born[value] = last_use[value] = position
        if step.otherwise is not None and step.otherwise < position:
            # What a loop takes from outside is needed again in its next iteration.
            for inner in steps[step.otherwise : position + 1]:
                for value in inner.operands:
                    if born.get(value, position) < step.otherwise:
                        last_use[value] = position
    deaths: list[list[int]] = [[] for _ in steps]
    for value, position in last_use.items():
        deaths[position].append(value)
    return deaths


def _close(step: Step, operands: list[int], results: list[int]) -> Closure:
    function, otherwise = step.function, step.otherwise
    fetch = (
        itemgetter(*operands)
        if len(operands) > 1
        else itemgetter(slice(operands[0], operands[0] + 1))
    )
    if otherwise is not None:
        return lambda registers: None if function(*fetch(registers)) else otherwise
    if len(results) == 1:
        (result,) = results

        def assign_one(registers: Registers) -> None:
            registers[result] = function(*fetch(registers))

        return assign_one

    def assign_each(registers: Registers) -> None:
        for result, value in zip(results, function(*fetch(registers)) or ()):
            registers[result] = value

    return assign_each
