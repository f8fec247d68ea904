"""The pieces that a session's run is made of. Each takes values by name, and returns more."""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, Protocol

import onnx

from rocfuse.onnxruntime.input_types import InputTypes, Values
from rocfuse.runtime.arguments import RunArguments
from rocfuse.runtime.faults import DataError, ShapeError
from rocfuse.runtime.program import Program
from rocfuse.support.errors import Error


class Step(Protocol):
    def run(self, values: Values, options: Any) -> dict[str, Any]:
        """`options` are onnxruntime's `RunOptions`, or None."""


class Chain:
    def __init__(self, steps: Sequence[Step], outputs: Sequence[str]) -> None:
        self._steps, self._outputs = steps, outputs

    def run(self, values: Values, options: Any) -> dict[str, Any]:
        known = dict(values)
        for step in self._steps:
            known |= step.run(known, options)
        return {name: known[name] for name in self._outputs}


class OnCpu:
    def __init__(self, session: Any) -> None:
        self._session = session
        inputs = (*session.get_inputs(), *session.get_overridable_initializers())
        self._inputs = [x.name for x in inputs]
        self._outputs = [x.name for x in session.get_outputs()]

    def run(self, values: Values, options: Any) -> dict[str, Any]:
        feed = {name: values[name] for name in self._inputs if name in values}
        return dict(zip(self._outputs, self._session.run(None, feed, options)))


class Compiled:
    """onnxruntime has the last word on shapes and data that the Program refuses."""

    def __init__(
        self,
        program: Program,
        outputs: Sequence[str],
        device: str | None,
        start_twin: Callable[[], Step],
        report: Callable[[Error], None],
    ) -> None:
        """`outputs` are the model's names. A Program renames one that repeats or is an input."""
        self._program, self._device, self._report = program, device, report
        self._inputs, self._outputs = list(program.inputs), outputs
        self._twin = cache(start_twin)

    def run(self, values: Values, options: Any) -> dict[str, Any]:
        inputs = [values[name] for name in self._inputs]
        try:
            return dict(zip(self._outputs, self._program.run(inputs, self._device)))
        except Error as problem:
            if not isinstance(problem, DataError | ShapeError) and self._fits(inputs):
                raise  # the GPU has failed, which running elsewhere would only hide
            refusal = problem
        results = self._twin().run(values, options)
        self._report(refusal)
        return results

    def _fits(self, inputs: Sequence[Any]) -> bool:
        planner = self._program.planner
        try:
            call = RunArguments(planner.inputs, {}, planner.broadcast(inputs) or inputs, None)
            planner.solve(call.shapes({}))
        except Error:
            return False
        return True


class TypedWhenRun:
    """A model that is planned anew for each kind of input that its runs bring."""

    def __init__(
        self,
        model: onnx.ModelProto,
        plan: Callable[[onnx.ModelProto], Step],
        as_declared: Step | None = None,
    ) -> None:
        self._types, self._plan = InputTypes(model), plan
        self._steps: dict[Hashable, Step] = {None: as_declared} if as_declared else {}
        self._lock = threading.Lock()

    def run(self, values: Values, options: Any) -> dict[str, Any]:
        if (key := self._types.key(values)) not in self._steps:
            with self._lock:
                if key not in self._steps:
                    self._steps[key] = self._plan(self._types.typed(values))
        return self._steps[key].run(values, options)
