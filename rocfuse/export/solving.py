"""How symbols get their values, as C tables. The planner has chosen the order."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from rocfuse.export.buffers import located
from rocfuse.export.extents import Extents
from rocfuse.export.text import Source, braces, numbers, string
from rocfuse.runtime.format.manifest import Broadcasting
from rocfuse.runtime.shapes.solving import InputAxis, Reading, Solver, SolvingStep
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.symbolic import Condition, possibly, symbols_in


class Equations:
    def __init__(
        self,
        source: Source,
        extents: Extents,
        inputs: Mapping[str, TensorType],
        number: Callable[[str], int],
    ) -> None:
        """`number` gives a buffer's."""
        self._source, self._extents, self._inputs, self._number = source, extents, inputs, number

    def reading(self, reading: Reading, source: int | str, axis: int = 0, passed: int = 0) -> str:
        """An `rf_reading`."""
        return braces(
            source,
            axis,
            self._extents.of(passed),
            self._equation(reading.extent, reading.step),
            string(located(reading.read.where) + reading.read.what),
            string(str(reading.extent) if symbols_in(reading.extent) else ""),
        )

    def conditions(self, slacks: Iterable[int]) -> str:
        """An `rf_conditions`."""
        extents = self._extents
        rows = (
            braces(extents.of(x), extents.symbols_in(x), string(str(Condition(x)))) for x in slacks
        )
        return self._source.array("rf_condition", "conditions", rows)

    def of_inputs(self, solver: Solver, broadcasting: Broadcasting | None) -> dict[str, str]:
        """The fields of a `rocfuse_program` that take the inputs' shapes."""
        solved = {axis: step for step, axis in solver.steps.values()}
        rows = [self._axis(axis, step) for axis, step in solved.items()]
        rows += [self._axis(axis) for axis in solver.axes if axis not in solved]
        found = {
            "axes": self._source.array("rf_axis", "axes", rows),
            "conditions": self.conditions(solver.conditions),
        }
        return found | (self._broadcasts(solver, broadcasting) if broadcasting else {})

    def _broadcasts(self, solver: Solver, broadcasting: Broadcasting) -> dict[str, str]:
        source, groups = self._source, []
        for places in broadcasting.axes:
            axes = (InputAxis(name, n, self._inputs[name].shape[n]) for name, n in places)
            groups.append(braces(source.array("rf_axis", "axes", map(self._axis, axes))))
        ways = sorted(
            _ways(x for x in solver.axes if x.input in self._inputs),
            key=lambda x: (len(symbols_in(x[1].scale)), possibly(x[1].rest != 0)),
        )
        limits = map(numbers, broadcasting.not_all_one)
        return {
            "broadcasts": source.array("rf_broadcast", "broadcasts", groups),
            "not_all_one": source.array("rf_list", "not_all_one", limits),
            "ways": source.array("rf_axis", "ways", (self._axis(*way) for way in ways)),
        }

    def _axis(self, axis: InputAxis, step: SolvingStep | None = None) -> str:
        return braces(
            self._number(axis.input),
            axis.number,
            self._equation(axis.extent, step),
            string(str(axis.extent)),
            self._extents.symbols_in(axis.extent, but=step.symbol if step else None),
        )

    def _equation(self, extent: int, step: SolvingStep | None) -> str:
        extents = self._extents
        if step is None:
            return braces("RF_NONE", 0, extents.of(extent))
        symbol = extents.symbol_numbers[step.symbol.name]
        return braces(symbol, extents.of(step.scale), extents.of(step.rest))


def _ways(axes: Iterable[InputAxis]) -> Iterator[tuple[InputAxis, SolvingStep]]:
    """Which axes have a say is only known in a run that broadcasts, so this lists them all."""
    for axis in axes:
        names = [symbol.name for symbol in symbols_in(axis.extent)]
        for name in names:
            if step := SolvingStep.of(axis.extent, {*names} - {name}):
                yield axis, step
