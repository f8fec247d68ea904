"""From an ONNX model to a module of the hip dialect."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import onnx

from rocfuse.dialects.conditions import add_conditions
from rocfuse.dialects.interface import set_broadcasting
from rocfuse.frontends.broadcasting import find_broadcasting
from rocfuse.frontends.model import Model, open_model
from rocfuse.frontends.onnx import signature
from rocfuse.frontends.onnx.conversion import Conversion
from rocfuse.frontends.onnx.initializers import Initializers, InputsMustBeConstant
from rocfuse.frontends.onnx.loading import TensorReader, files_named_in, load_model, require_text
from rocfuse.frontends.onnx.node import Unrolling
from rocfuse.frontends.onnx.problems import Problems
from rocfuse.frontends.onnx.stand_ins import Blocked, Slot
from rocfuse.frontends.pinned import PinnedValues
from rocfuse.frontends.symbols import Ranges, Symbols
from rocfuse.frontends.vocabulary.emission import emit_module
from rocfuse.frontends.vocabulary.functions import Scope
from rocfuse.frontends.vocabulary.tensors import Tensor
from rocfuse.mlir import ir
from rocfuse.support.errors import Error
from rocfuse.types.seeds import SEED

__all__ = ["InputsMustBeConstant", "import_model"]


def import_model(
    source: Model | Path | onnx.ModelProto,
    context: ir.Context,
    shapes: Mapping[str, Sequence[int]] | None = None,
    ranges: Ranges | None = None,
    values: PinnedValues | None = None,
) -> ir.Module:
    """A module whose `@main_graph` computes the model. `shapes` and `values` pin inputs by name.

    One Error lists all that cannot be imported. It is an InputsMustBeConstant if the only trouble
    is that shapes, axes or the like are graph inputs.
    """
    model = open_model(source)
    try:
        proto, initializers = load_model(model), Initializers(TensorReader(model))
        if model.path is not None:
            model.note_files(files_named_in(proto))
        attempt = partial(_import, proto, initializers, context, shapes or {}, values or {})
        unrolling = Unrolling()
        try:
            return _settled(partial(attempt, unrolling), Symbols(ranges or {}))
        except Error:
            # A later node may need a shape or a value that is known only if a loop is unrolled.
            if unrolling.was_declined:
                with suppress(Error):
                    unrolled = partial(attempt, Unrolling(is_preferred=True))
                    return _settled(unrolled, Symbols(ranges or {}))
            raise
    except Error as error:
        if model.path is not None:
            error.where = model.name
        raise


def _settled(attempt: Callable[[Symbols], ir.Module], symbols: Symbols) -> ir.Module:
    module = symbols.settle(lambda: attempt(symbols))

    @contextmanager
    def imported(trial: Symbols) -> Iterator[ir.Operation]:
        other = attempt(trial)
        with other.context, ir.Location.unknown():
            yield _function(other)

    add_conditions(_function(module), symbols.conditions)
    set_broadcasting(_function(module), find_broadcasting(symbols, imported))
    return module


def _function(module: ir.Module) -> ir.Operation:
    return module.body.operations[0].operation


def _import(
    model: onnx.ModelProto,
    initializers: Initializers,
    context: ir.Context,
    shapes: Mapping[str, Sequence[int]],
    values: PinnedValues,
    unrolling: Unrolling,
    symbols: Symbols,
) -> ir.Module:
    if not model.graph.output or not model.opset_import:
        raise Error("this is not a complete ONNX model: it has no graph outputs or no opset")
    require_text(*(info.name for info in (*model.graph.input, *model.graph.output)))
    if any(info.name == SEED for info in (*model.graph.input, *model.graph.output)):
        raise Error(f"the name '{SEED}' is kept for the seed of random ops")
    problems = Problems(symbols)
    given = signature.input_tensors(model.graph, shapes, values, symbols, problems)
    inputs = {name: x for name, x in given.items() if x and name not in values}
    problems.inputs = {name: x.type for name, x in inputs.items()}
    conversion, scope = Conversion(model, initializers, unrolling), Scope(symbols)
    results = conversion.run({name: x or Blocked() for name, x in given.items()}, scope, problems)
    if None not in given.values() and not any(isinstance(x, Blocked) for x in results):
        problems.clear()  # only a branch that is never taken, or the like, needed what failed
    outputs = []
    for info, result in zip(model.graph.output, results):
        problems.value = info.name
        try:
            _check_output(info, result)
        except Error as error:
            problems.add(f"output '{info.name}'", error)
        if isinstance(result, Tensor):
            outputs.append((info.name, result))
    if problems:
        raise problems.error()
    symbols.require_all_known()
    inputs |= conversion.draws.hidden_inputs()
    with context, ir.Location.unknown():
        return emit_module(list(inputs.items()), outputs, scope.origins, initializers.baked)


def _check_output(info: onnx.ValueInfoProto, result: Slot) -> None:
    is_untyped = info.type.WhichOneof("value") in (None, "tensor_type") and (
        not info.type.tensor_type.elem_type
    )
    declared = None if is_untyped else signature.element_type(info)
    if isinstance(result, Blocked):
        return
    if not isinstance(result, Tensor):
        raise Error("is not a tensor")
    if declared not in (None, result.dtype):
        raise Error(f"is declared as {declared}, but the graph gives {result.dtype}")
