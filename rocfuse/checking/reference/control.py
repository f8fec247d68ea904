"""Branches and loops, for the evaluator."""

from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np

from rocfuse import mlir
from rocfuse.checking.compare import Expectation
from rocfuse.dialects import control, table
from rocfuse.mlir import ir
from rocfuse.runtime.shapes.solving import Binding
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.values import substitute

Values = dict[str, int]
Run = Callable[[ir.Operation, Sequence[Expectation], Values], list[Expectation]]
"""Evaluates a function, given its symbols' values."""


def perform(
    op: ir.Operation, inputs: Sequence[Expectation], values: Values, run: Run
) -> list[Expectation]:
    """`values` gains the symbols that the results' shapes give."""
    settings, calls, remaining = control.settings_of(op), control.calls_of(op), iter(inputs)
    operands = [list(islice(remaining, len(call.operands))) for call in calls]
    types = [mlir.type_of(result) for result in op.results]
    if op.name == control.IF:
        taken = 0 if substitute(settings["condition"], values) else 1
        results = _call(op, calls[taken], operands[taken], values, run)
    else:
        [call], [given], count = calls, operands, settings["carried"]
        trips = []
        for _ in range(substitute(settings["trips"], values)):
            trips.append(_call(op, call, given, values, run))
            given[:count] = trips[-1][:count]
            if settings["conditional"] and not trips[-1][-1].value:
                break
        stacked = enumerate(types[count:], count)
        results = given[:count] + [_stack([x[n] for x in trips], t, values) for n, t in stacked]
    _bind(_axes(types, results), values)
    return results


def _call(
    op: ir.Operation, call: control.Call, inputs: Sequence[Expectation], outer: Values, run: Run
) -> list[Expectation]:
    body = ir.SymbolTable(op.parent.parent)[call.body].operation
    arguments = (x for x in mlir.body_of(body).arguments if str(x.type) != table.CONTEXT_TYPE)
    passed = zip(control.extents_of(body), (substitute(x, outer) for x in call.extents))
    values = dict(outer)
    _bind([*passed, *_axes(list(map(mlir.type_of, arguments)), inputs)], values)
    return run(body, inputs, values)


def _axes(types: Sequence[TensorType], given: Sequence[Expectation]) -> list[tuple[int, int]]:
    return [pair for x, y in zip(types, given) for pair in zip(x.shape, y.value.shape)]


def _bind(pairs: Sequence[tuple[int, int]], values: Values) -> None:
    """Each pair is an extent and what it is found to be."""
    binding = Binding([("an extent", extent) for extent, _ in pairs], values, "")
    binding.bind([found for _, found in pairs], values)


def _stack(rows: Sequence[Expectation], tensor: TensorType, values: Values) -> Expectation:
    if not rows:
        shape = tensor.at({symbol.name: symbol.least for symbol in tensor.symbols} | values).shape
        return Expectation.exactly(np.empty((0, *shape[1:]), tensor.dtype.numpy))
    if len({row.value.shape for row in rows}) > 1:
        raise Error("the trips of a loop give rows of different shapes")
    if all(row.is_exact for row in rows):
        return Expectation.exactly(np.stack([row.value for row in rows]))
    return Expectation(*map(np.stack, zip(*((row.value, row.low, row.high) for row in rows))))
