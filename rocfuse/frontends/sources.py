"""Whatever `rocfuse.compile` is given, as a module of `hip` ops of its own."""

from collections.abc import Mapping, Sequence

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.dialects.syntax.reader import parse
from rocfuse.errors import Error
from rocfuse.frontends import host_ops
from rocfuse.frontends.host_ops import Pointwise
from rocfuse.frontends.model import Model, open_model
from rocfuse.frontends.symbols import Ranges
from rocfuse.mlir import ir

Shapes = Mapping[str, Sequence[int]]


def read_source(
    source: object,
    context: ir.Context,
    shapes: Shapes | None,
    ops: Sequence[Pointwise] = (),
    ranges: Ranges | None = None,
) -> ir.Module:
    """`ops` are the rows of the host's own ops."""
    rows, model = host_ops.rows_by_name(ops), open_model(source)
    if model.is_onnx:
        from rocfuse.frontends.onnx.importer import import_model  # onnx is slow to import

        return import_model(model, context, shapes, ranges)
    module = _parse(model, context)
    for function in dispatch.chosen_functions(module.operation, ()):
        require_none(host_ops.convert(function, rows) if rows else [])
        if has_tosa(function):
            from rocfuse.frontends.tosa import conversion

            require_none(conversion.convert(function))
    return module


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
    ops = (op for block in function.regions[0].blocks for op in mlir.ops_in(block))
    return any(op.name.startswith("tosa.") for op in ops)


def require_none(refusals: Sequence[Error]) -> None:
    """One error names every kind of op that could not be converted."""
    first_of_each: dict[str, Error] = {}
    for error in refusals:
        first_of_each.setdefault(error.message, error)
    if first_of_each:
        first, *others = first_of_each.values()
        raise Error("\n".join([first.message, *map(str, others)]), first.where)
