"""Finding the symbols' values from the shapes of a run's inputs, and from what it reads back."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

from rocfuse.runtime.faults import DataError, ShapeError
from rocfuse.runtime.format.template import ReadBack
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Shape, TensorType
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import (
    Condition,
    of,
    polynomial,
    possibly,
    symbols_in,
    terms_of,
    without,
)
from rocfuse.types.extents.values import substitute


@dataclass(frozen=True)
class InputAxis:
    input: str
    number: int
    extent: int

    def found_in(self, shapes: Mapping[str, Shape]) -> int:
        return shapes[self.input][self.number]

    def described(self, shapes: Mapping[str, Shape]) -> str:
        where = f"axis {self.number} of input {self.input!r}"
        return f"{where} has {self.extent} = {self.found_in(shapes)}"


@dataclass(frozen=True)
class SolvingStep:
    """An extent is `scale * symbol + rest`, in which other symbols are known by then."""

    symbol: Symbol
    scale: int
    rest: int

    @staticmethod
    def of(extent: int, known: Container[str]) -> "SolvingStep | None":
        unknown = [x for x in symbols_in(extent) if x.name not in known]
        if len(unknown) != 1:
            return None
        [symbol] = unknown
        parts = ((without(atoms, unknown), n) for atoms, n in terms_of(extent).items())
        scale = polynomial({atoms: n for atoms, n in parts if atoms is not None})
        rest = extent - scale * of(symbol)
        return None if symbol in symbols_in(scale, rest) else SolvingStep(symbol, scale, rest)

    def value(self, found: int, values: Mapping[str, int]) -> int:
        """An Error's message is a clause, to follow the statement of what was found."""
        symbol = self.symbol
        scale, rest = substitute(self.scale, values), substitute(self.rest, values)
        if scale == 0:
            raise Error(f"which leaves symbol {symbol.name!r} open")
        value, remainder = divmod(found - rest, scale)
        if remainder:
            raise Error(f"which no value of {symbol.name!r} gives")
        if not symbol.least <= value <= symbol.most:
            raise Error(f"but {outside(symbol)}")
        return value


class Reading:
    """A read-back, which gives the one symbol in its extent that is new, or else is a check."""

    def __init__(self, read: ReadBack, extent: int, known: Container[str]) -> None:
        self.buffer, self.read, self.extent = read.buffer, read, extent
        self.step = SolvingStep.of(extent, known)
        for symbol in symbols_in(extent) if self.step is None else ():
            if symbol.name not in known:
                complaint = f"symbol {symbol.name!r} cannot be worked out from {read.what}"
                raise Error(f"{complaint}, which is {extent}", read.where or None)

    def bind(self, found: int, values: dict[str, int]) -> None:
        try:
            if self.step is not None:
                values[self.step.symbol.name] = self.step.value(found, values)
            elif found != (needed := substitute(self.extent, values)):
                spelled = f"{self.extent} = " if symbols_in(self.extent) else ""
                raise Error(f"but the model needs {spelled}{needed}")
        except Error as problem:
            message = f"{self.read.what} is {found}, {problem.message}"
            raise DataError(message, self.read.where or None) from None


class Binding:
    """Several readings at once, such as the shapes that go into a body, in an order that works."""

    def __init__(
        self, extents: Sequence[tuple[str, int]], known: Iterable[str], where: str
    ) -> None:
        """Each extent comes with what messages call it."""
        self.extents = [extent for _, extent in extents]
        self.symbols = {symbol.name for symbol in symbols_in(*self.extents)}
        self.readings: list[tuple[int, Reading]] = []
        names, left = set(known), dict(enumerate(extents))
        while left:
            solved = [n for n, (_, x) in left.items() if SolvingStep.of(x, names)]
            for number in solved[:1] or list(left):
                what, extent = left.pop(number)
                self.readings.append((number, Reading(ReadBack("", 0, what, where), extent, names)))
                names |= {symbol.name for symbol in symbols_in(extent)}

    def bind(self, found: Sequence[int], values: dict[str, int]) -> None:
        for number, reading in self.readings:
            reading.bind(found[number], values)


class Solver:
    def __init__(self, symbols: Iterable[Symbol], inputs: Mapping[str, TensorType]) -> None:
        axes = (InputAxis(name, *axis) for name, x in inputs.items() for axis in enumerate(x.shape))
        self.axes = [axis for axis in axes if symbols_in(axis.extent)]
        self.steps: dict[str, tuple[SolvingStep, InputAxis]] = {}
        self.conditions: list[int] = []
        while steps := [(x, a) for a in self.axes if (x := SolvingStep.of(a.extent, self.steps))]:
            plainest = min(
                steps, key=lambda x: (len(symbols_in(x[0].scale)), possibly(x[0].rest != 0))
            )
            self.steps[plainest[0].symbol.name] = plainest
        for symbol in symbols:
            if symbol.name not in self.steps:
                raise Error(f"symbol {symbol.name!r} cannot be worked out from the inputs' shapes")

    def take_conditions(self, conditions: Sequence[int]) -> list[int]:
        """Have `solve` check those that the inputs' shapes decide, and return the others."""
        self.conditions = [
            slack for slack in conditions if all(x.name in self.steps for x in symbols_in(slack))
        ]
        return [slack for slack in conditions if slack not in self.conditions]

    def solve(self, shapes: Mapping[str, Shape]) -> dict[str, int]:
        """The shapes have the right ranks."""
        values: dict[str, int] = {}
        for name, (step, axis) in self.steps.items():
            try:
                values[name] = step.value(axis.found_in(shapes), values)
            except Error as problem:
                raise Error(f"{axis.described(shapes)}, {problem.message}") from None
        for axis in self.axes:
            if substitute(axis.extent, values) != axis.found_in(shapes):
                raise self._contradiction(axis, shapes)
        unchecked(self.conditions, values)
        return values

    def _contradiction(self, axis: InputAxis, shapes: Mapping[str, Shape]) -> Error:
        names = [symbol.name for symbol in symbols_in(axis.extent)]
        others = " and ".join(self.steps[name][1].described(shapes) for name in names)
        subject = " and ".join(map(repr, names))
        return Error(f"the inputs disagree on {subject}: {others}, but {axis.described(shapes)}")


def unchecked(conditions: Iterable[int], values: Mapping[str, int]) -> list[int]:
    """Check each condition whose symbols have values, and return the others."""
    left = []
    for slack in conditions:
        if symbols_in(found := substitute(slack, values)):
            left.append(slack)
        elif found < 0:
            given = " and ".join(f"{x} is {values[x.name]}" for x in symbols_in(slack))
            raise ShapeError(f"the model needs {Condition(slack)}, but {given or 'that is false'}")
    return left


def outside(symbol: Symbol) -> str:
    return f"symbol {symbol.name!r} must be from {symbol.least} to {symbol.most}"
