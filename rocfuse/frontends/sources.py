"""Whatever `rocfuse.compile` is given, as a module of its own, and then in `hip` ops alone."""

from collections.abc import Mapping, Sequence
from functools import partial

from rocfuse import mlir
from rocfuse.dialects import constants
from rocfuse.dialects.builder import Builder
from rocfuse.dialects.definition import Unsupported
from rocfuse.dialects.interface import graph_inputs, remove_inputs
from rocfuse.dialects.syntax.reader import parse
from rocfuse.frontends import host_ops
from rocfuse.frontends.host_ops import Pointwise
from rocfuse.frontends.model import Model
from rocfuse.frontends.open_extents.naming import Shapes, name_extents
from rocfuse.frontends.pinned import PinnedValues, unknown_shape
from rocfuse.frontends.symbols import Ranges
from rocfuse.mlir import ir
from rocfuse.support.errors import Error, together
from rocfuse.types.datatypes import TensorType

Rows = Mapping[str, Pointwise]
"""The rows of a host's own ops, by name."""


def read_source(
    model: Model, context: ir.Context, shapes: Shapes, ranges: Ranges, values: PinnedValues
) -> ir.Module:
    """MLIR comes as it is written, and may still need the functions below."""
    if model.is_onnx:
        from rocfuse.frontends.onnx.importer import import_model  # onnx is slow to import

        return import_model(model, context, shapes, ranges, values)
    module = _parse(model, context)
    if model.path is not None:
        model.note_files(constants.files_named_in(module.operation))
    return module


def name_open_extents(
    function: ir.Operation, rows: Rows, shapes: Shapes, ranges: Ranges, *, may_read_back: bool
) -> None:
    """Name extents through `hip`, TOSA and host ops. An Error leaves the function as it was."""

    def result_type(op: ir.Operation, build: Builder) -> TensorType:
        if op.name in rows:
            return host_ops.result_type(op, rows[op.name])
        if not _is_tosa(op):
            raise Unsupported("is not supported")
        from rocfuse.frontends.tosa import conversion

        return conversion.result_type(op, build)

    convert = partial(convert_foreign, rows=rows)
    name_extents(
        function, graph_inputs(function), shapes, ranges, result_type, convert, may_read_back
    )


def convert_foreign(function: ir.Operation, rows: Rows) -> None:
    require_none(host_ops.convert(function, rows) if rows else [])
    if has_tosa(function):
        from rocfuse.frontends.tosa import conversion

        require_none(conversion.convert(function))


def pin_inputs(function: ir.Operation, values: PinnedValues) -> None:
    """Put constants in the place of these inputs."""
    inputs = graph_inputs(function)
    for name, value in values.items():
        if name not in inputs:
            raise Error(f"the model has no input '{name}'; it has {', '.join(inputs)}")
        tensor = mlir.type_of(inputs[name])
        if tensor.symbols and not value.shape:
            raise unknown_shape(name)
        array = value.array(name, tensor.shape, tensor.dtype)
        with ir.InsertionPoint.at_block_begin(mlir.body_of(function)), function.location:
            inputs[name].replace_all_uses_with(constants.create(array, dtype=tensor.dtype))
    if values:
        remove_inputs(function, values)


def _parse(model: Model, context: ir.Context) -> ir.Module:
    try:
        return parse(model.contents, model.name, context)
    except Error:
        if model.module is None or isinstance(model.module.operation, ir.Operation):
            raise
    # Builds of MLIR disagree on bytecode more than on generic text, which is only slower.
    text = model.module.operation.get_asm(print_generic_op_form=True, enable_debug_info=True)
    return parse(text, model.name, context)


def has_tosa(function: ir.Operation) -> bool:
    return any(map(_is_tosa, mlir.own_ops(function)))


def _is_tosa(op: ir.Operation) -> bool:
    return bool(op.name.startswith("tosa."))


def require_none(refusals: Sequence[Error]) -> None:
    """One error names every kind of op that could not be converted."""
    first_of_each: dict[str, Error] = {}
    for error in refusals:
        first_of_each.setdefault(error.message, error)
    if first_of_each:
        first, *others = first_of_each.values()
        raise together(refusals, "\n".join([first.message, *map(str, others)]))
