"""Running a function of tensor ops in NumPy."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from rocfuse import mlir
from rocfuse.checking.compare import Expectation
from rocfuse.checking.reference import bounds
from rocfuse.checking.reference.application import Application
from rocfuse.checking.reference.control import perform
from rocfuse.dialects import constants, control, dispatch, host, table
from rocfuse.dialects.definition import Op
from rocfuse.dialects.ops import formula
from rocfuse.dialects.symbols import pinned
from rocfuse.frontends.hip import expansions
from rocfuse.mlir import ir
from rocfuse.runtime.format.template import ReadBack
from rocfuse.runtime.shapes.solving import Reading
from rocfuse.storage.model_files import read_extent
from rocfuse.support.errors import Error
from rocfuse.support.traversal import bottom_up
from rocfuse.types.datatypes import Array, Shape, TensorType


def evaluate(
    function: ir.Operation, inputs: Sequence[Array], folder: Path | None = None
) -> list[Array]:
    """The results of a graph or kernel function. `folder` holds any weights files."""
    results = _Evaluator(folder, fast=False, keeps_bounds=False).run(function, inputs)
    return [np.array(result.value, order="C") for result in results]


def expect(
    function: ir.Operation,
    inputs: Sequence[Array],
    folder: Path | None = None,
    numerics: str = "exact",
) -> list[Expectation]:
    """The same results, each with the range in which those of a correct kernel lie.

    The ranges allow for the worst at every op, so they suit a kernel or a small graph. Over a
    deep model they grow until they say nothing.
    """
    return _Evaluator(folder, fast=numerics == "fast", keeps_bounds=True).run(function, inputs)


def data_arguments(function: ir.Operation) -> list[ir.Value]:
    """A function's arguments, without the context."""
    return [x for x in mlir.body_of(function).arguments if str(x.type) != table.CONTEXT_TYPE]


@dataclass(frozen=True)
class _Step:
    operation: ir.Operation
    view: Op | None
    inputs: Sequence[ir.Value | None]


@dataclass(frozen=True)
class _Evaluator:
    folder: Path | None
    fast: bool
    keeps_bounds: bool
    symbols: dict[str, int] = field(default_factory=dict)
    """The values that read-backs have given so far."""

    def run(self, function: ir.Operation, inputs: Sequence[Array]) -> list[Expectation]:
        arguments = data_arguments(function)
        if len(inputs) != len(arguments):
            name = dispatch.symbol(function)
            raise Error(f"'{name}' takes {len(arguments)} inputs, but was given {len(inputs)}")
        if symbols := [s for x in arguments for s in mlir.type_of(x).symbols]:
            raise Error(f"cannot evaluate a function until its symbol {symbols[0]} has a value")
        given = [_checked(x, mlir.type_of(argument)) for x, argument in zip(inputs, arguments)]
        with function.context, function.location, np.errstate(all="ignore"):
            return self._call(function, [Expectation.exactly(x) for x in given])

    def _call(self, function: ir.Operation, inputs: Sequence[Expectation]) -> list[Expectation]:
        values = {
            argument: _reshaped(x, self._type_of(argument).shape)
            for argument, x in zip(data_arguments(function), inputs)
        }
        *body, terminator = mlir.ops_in(mlir.body_of(function))
        returned = list(terminator.operands)
        steps, uses = _live_steps(body, returned)
        for step in steps:
            operands = [None if x is None else values[x] for x in step.inputs]
            with mlir.located(step.operation.location):
                results = self._perform(step, operands, function)
            for result, x in zip(step.operation.results, results):
                if uses[result]:
                    values[result] = x if self.keeps_bounds else Expectation.exactly(x.value)
            for used in step.inputs:
                uses[used] -= 1
                if used is not None and not uses[used]:
                    del values[used]
        return [values[x] for x in returned]

    def _call_body(
        self, body: ir.Operation, inputs: Sequence[Expectation], symbols: dict[str, int]
    ) -> list[Expectation]:
        return replace(self, symbols=symbols)._call(body, inputs)

    def _perform(
        self, step: _Step, inputs: bounds.Inputs, function: ir.Operation
    ) -> list[Expectation]:
        operation = step.operation
        if step.view is not None:
            return self._apply(
                pinned(step.view, self.symbols) if self.symbols else step.view, inputs
            )
        if operation.name == host.READ_BACK:
            self._read_back(operation, *(x.value.item() for x in inputs if x))
            return []
        if control.is_control(operation):
            return perform(operation, [x for x in inputs if x], self.symbols, self._call_body)
        if dispatch.is_dispatch(operation):
            results = self._call(_kernel(operation, function), [x for x in inputs if x])
            shapes = (self._type_of(result).shape for result in operation.results)
            return list(map(_reshaped, results, shapes))
        if operation.name in expansions.RULES:
            return self._expanded(operation, inputs)
        tensor = self._type_of(operation.result)
        if operation.name in constants.CONSTANT_OPS:
            read_file = partial(read_extent, folders=[self.folder]) if self.folder else None
            return [Expectation.exactly(_checked(constants.read(operation, read_file), tensor))]
        if not tensor.is_static:
            raise Error(f"cannot evaluate the dynamic shape {tensor}")
        return [Expectation.exactly(np.zeros(tensor.shape, tensor.dtype.numpy))]

    def _type_of(self, value: ir.Value) -> TensorType:
        return mlir.type_of(value).at(self.symbols)

    def _read_back(self, operation: ir.Operation, found: int) -> None:
        extent, what = host.reading_of(operation)
        read = ReadBack("", str(extent), what, mlir.place(operation.location) or "")
        Reading(read, extent, self.symbols).bind(found, self.symbols)

    def _apply(self, op: Op, inputs: bounds.Inputs) -> list[Expectation]:
        if op.name == formula.NAME:
            result = formula.Formula(op).evaluate(
                [x for x in inputs if x],
                lambda number, dtype: Expectation.exactly(np.array(number, dtype.numpy)),
                lambda step, operands: self._apply(step, operands)[0],
            )
            return [result.moved(lambda x: np.broadcast_to(x, op.result.shape))]
        return Application.of(op).expect(inputs, self.fast)

    def _expanded(self, operation: ir.Operation, inputs: bounds.Inputs) -> list[Expectation]:
        """hip-ep's compound ops are defined in terms of others."""
        expansion = expansions.expansion(operation)
        given = dict(zip(_data_operands(operation), inputs))
        values = {x: given[value] for x, value in expansion.arguments.items()}
        for x in bottom_up(expansion.results, lambda x: x.operands):
            if x.step is not None:
                values[x] = self._apply(x.step, [n and values[n] for n in x.step.inputs])[x.number]
            elif x.known is not None:
                values[x] = Expectation.exactly(x.known)
        return list(filter(None, map(values.get, expansion.results)))


def _data_operands(operation: ir.Operation) -> list[ir.Value]:
    return list(operation.operands)[1 : -len(operation.results)]


def _live_steps(
    body: Sequence[ir.Operation], returned: Sequence[ir.Value]
) -> tuple[list[_Step], Counter[ir.Value | None]]:
    """The ops that the results depend on, and how often each value is read."""
    uses = Counter[ir.Value | None](returned)
    steps = []
    for operation in reversed(body):
        if operation.name in host.DEFINES_SYMBOLS:
            step = _Step(operation, None, list(operation.operands))
        elif not any(uses[result] for result in operation.results):
            continue
        elif dispatch.is_dispatch(operation):
            step = _Step(operation, None, dispatch.inputs_by_choice(operation)[-1])
        elif operation.name in (*constants.CONSTANT_OPS, *constants.EMPTY_OPS):
            step = _Step(operation, None, ())
        elif operation.name in expansions.RULES:
            step = _Step(operation, None, _data_operands(operation))
        else:
            op = table.view(operation)
            step = _Step(operation, op, op.inputs[:1] if op.definition.is_reshape else op.inputs)
        uses.update(step.inputs)
        steps.append(step)
    return steps[::-1], uses


def _kernel(call: ir.Operation, caller: ir.Operation) -> ir.Operation:
    name, symbols = dispatch.callee(call), ir.SymbolTable(caller.parent)
    if name not in symbols:
        raise Error(f"cannot evaluate a dispatch of '{name}', which is not in the module")
    kernel = symbols[name].operation
    if any(map(dispatch.is_dispatch, mlir.ops_in(mlir.body_of(kernel)))):
        raise Error(f"the kernel '{name}' has a dispatch of its own")
    return kernel


def _checked(array: Array, tensor: TensorType) -> Array:
    array = np.asarray(array)
    if array.dtype != tensor.dtype.numpy or array.size != tensor.size:
        raise Error(f"expected {tensor}, but was given {TensorType.of(array)}")
    return np.asarray(array.view(np.uint8) != 0) if tensor.dtype.is_bool else array


def _reshaped(x: Expectation, shape: Shape) -> Expectation:
    return x.moved(lambda array: array.reshape(shape))
