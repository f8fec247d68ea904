"""A kernel as a flat list of closures over a list of registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from rocfuse.checking.simulator.semantics import Function

Registers = list[Any]
Closure = Callable[[Registers], int | None]
"""A closure returns the position to jump to, or None to go on to the next."""

BATCH = 0
"""The number of the value, and of the register, that is the running Batch."""


@dataclass(eq=False)
class CodeStep:
    """`results = function(*operands)`, on values known by number."""

    function: Function
    operands: Sequence[int]
    results: Sequence[int] = ()
    origin: str = ""
    """The op, for a fault's message."""
    otherwise: "CodeStep | None" = None
    """If this is set, the step is a test, and jumps here when the function returns false."""


@dataclass(frozen=True)
class Code:
    closures: list[Closure]
    origins: list[str]
    registers: Registers
    """Each batch copies these, and puts itself and the arguments first."""


def link(steps: list[CodeStep], presets: dict[int, Any]) -> Code:
    """Give values registers. Reusing one frees the dead array in it while that is still cached.

    Each value is set by one step, or is in `presets`: the batch, the arguments, then constants.
    """
    register = {value: position for position, value in enumerate(presets)}
    registers = list(presets.values())
    positions = {step: position for position, step in enumerate(steps)}
    jumps = [positions[step.otherwise] if step.otherwise else None for step in steps]
    free: list[int] = []
    closures = []
    for step, jump, dying in zip(steps, jumps, _deaths(steps, jumps)):
        operands = [register[value] for value in step.operands]
        free += [register[value] for value in dying if value not in step.results]
        for value in step.results:
            if not free:
                free.append(len(registers))
                registers.append(None)
            register[value] = free.pop()
        free += [register[value] for value in step.results if value in dying]
        results = [register[value] for value in step.results]
        closures.append(_close(step.function, operands, results, jump))
    return Code(closures, [step.origin for step in steps], registers)


def _deaths(steps: list[CodeStep], jumps: list[int | None]) -> list[list[int]]:
    """List for each step the values that are not needed after it."""
    born: dict[int, int] = {}
    last_use: dict[int, int] = {}
    for position, (step, jump) in enumerate(zip(steps, jumps)):
        for value in step.operands:
            if value in born:
                last_use[value] = position
        for value in step.results:
            born[value] = last_use[value] = position
        if jump is not None and jump < position:
            # What a loop takes from outside is needed again in its next iteration.
            for inner in steps[jump : position + 1]:
                for value in inner.operands:
                    if born.get(value, position) < jump:
                        last_use[value] = position
    deaths: list[list[int]] = [[] for _ in steps]
    for value, position in last_use.items():
        deaths[position].append(value)
    return deaths


def _close(
    function: Function, operands: list[int], results: list[int], jump: int | None
) -> Closure:
    first = operands[0]
    fetch = itemgetter(*operands) if len(operands) > 1 else itemgetter(slice(first, first + 1))
    if jump is not None:
        return lambda registers: None if function(*fetch(registers)) else jump
    if len(results) == 1:
        (result,) = results

        def assign_one(registers: Registers) -> None:
            registers[result] = function(*fetch(registers))

        return assign_one

    def assign_each(registers: Registers) -> None:
        for result, value in zip(results, function(*fetch(registers)) or ()):
            registers[result] = value

    return assign_each
