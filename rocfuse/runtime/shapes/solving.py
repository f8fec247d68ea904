"""Finding the symbols' values from the shapes of a run's inputs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Shape, TensorType
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import of, polynomial, possibly, symbols_in, terms_of, without
from rocfuse.types.extents.values import substitute


@dataclass(frozen=True)
class _InputAxis:
    input: str
    number: int
    extent: int

    def found_in(self, shapes: Mapping[str, Shape]) -> int:
        return shapes[self.input][self.number]

    def described(self, shapes: Mapping[str, Shape]) -> str:
        where = f"axis {self.number} of input {self.input!r}"
        return f"{where} has {self.extent} = {self.found_in(shapes)}"


@dataclass(frozen=True)
class _Step:
    """The axis's extent is `scale * symbol + rest`, in which other symbols are known by then."""

    symbol: Symbol
    axis: _InputAxis
    scale: int
    rest: int


class Solver:
    def __init__(self, symbols: Iterable[Symbol], inputs: Mapping[str, TensorType]) -> None:
        axes = (
            _InputAxis(name, *axis) for name, x in inputs.items() for axis in enumerate(x.shape)
        )
        self._axes = [axis for axis in axes if symbols_in(axis.extent)]
        self._steps: dict[str, _Step] = {}
        while steps := [step for axis in self._axes if (step := self._step(axis))]:
            plainest = min(steps, key=lambda x: (len(symbols_in(x.scale)), possibly(x.rest != 0)))
            self._steps[plainest.symbol.name] = plainest
        for symbol in symbols:
            if symbol.name not in self._steps:
                raise Error(f"symbol {symbol.name!r} cannot be worked out from the inputs' shapes")

    def _step(self, axis: _InputAxis) -> _Step | None:
        unknown = [x for x in symbols_in(axis.extent) if x.name not in self._steps]
        if len(unknown) != 1:
            return None
        [symbol] = unknown
        parts = ((without(atoms, unknown), n) for atoms, n in terms_of(axis.extent).items())
        scale = polynomial({atoms: n for atoms, n in parts if atoms is not None})
        rest = axis.extent - scale * of(symbol)
        return None if symbol in symbols_in(scale, rest) else _Step(symbol, axis, scale, rest)

    def solve(self, shapes: Mapping[str, Shape]) -> dict[str, int]:
        """The shapes have the right ranks."""
        values: dict[str, int] = {}
        for name, step in self._steps.items():
            symbol, axis = step.symbol, step.axis
            values[name] = self._value(step, shapes, values)
            if not symbol.least <= values[name] <= symbol.most:
                raise Error(f"{axis.described(shapes)}, but {outside(symbol)}")
        for axis in self._axes:
            if substitute(axis.extent, values) != axis.found_in(shapes):
                raise self._contradiction(axis, shapes)
        return values

    def _value(self, step: _Step, shapes: Mapping[str, Shape], values: Mapping[str, int]) -> int:
        symbol, axis = step.symbol, step.axis
        scale, rest = substitute(step.scale, values), substitute(step.rest, values)
        if scale == 0:
            raise Error(f"{axis.described(shapes)}, which leaves symbol {symbol.name!r} open")
        value, remainder = divmod(axis.found_in(shapes) - rest, scale)
        if remainder:
            raise Error(f"{axis.described(shapes)}, which no value of {symbol.name!r} gives")
        return value

    def _contradiction(self, axis: _InputAxis, shapes: Mapping[str, Shape]) -> Error:
        names = [symbol.name for symbol in symbols_in(axis.extent)]
        others = " and ".join(self._steps[name].axis.described(shapes) for name in names)
        subject = " and ".join(map(repr, names))
        return Error(f"the inputs disagree on {subject}: {others}, but {axis.described(shapes)}")


def outside(symbol: Symbol) -> str:
    return f"symbol {symbol.name!r} must be from {symbol.least} to {symbol.most}"
