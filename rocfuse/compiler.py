"""`rocfuse.compile`: the pipeline from a model to a Program."""

import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from rocfuse import mlir
from rocfuse.assembly import assemble, graph_inputs
from rocfuse.dialects import constants, dispatch, table
from rocfuse.dialects.definition import Unsupported
from rocfuse.errors import Error
from rocfuse.frontends.sources import Shapes, read_source
from rocfuse.lowering import pool
from rocfuse.mlir import ir
from rocfuse.passes import kernels
from rocfuse.passes.assign_layouts import AssignLayouts
from rocfuse.passes.assign_perf_config import AssignPerfConfig
from rocfuse.passes.base import Pass
from rocfuse.passes.fuse import PLANNERS, Fuse
from rocfuse.passes.merge_siblings import MergeSiblings
from rocfuse.passes.narrow import Narrow
from rocfuse.passes.pack_weights import PackWeights
from rocfuse.passes.simplify import Simplify
from rocfuse.passes.split_rows import SplitRows
from rocfuse.runtime.program import Program
from rocfuse.targets.architectures import architecture
from rocfuse.traversal import bottom_up


def compile(
    source: object,
    arch: str = "gfx942",
    fusion: str = "graph",
    numerics: str = "exact",
    shapes: Shapes | None = None,
    symbols: Mapping[str, Sequence[int]] | None = None,
    dtype: str | None = None,
    *,
    plan: str | os.PathLike[str] | None = None,
) -> Program:
    """Compile a model: a path to `.mlir` or `.onnx`, MLIR text, an MLIR module or a ModelProto.

    Args:
        arch: a gfx name, `sm_80` or `sm_90`.
        fusion: `graph`, `chains` or `none`. Under exact numerics all three give the same bits.
        numerics: `exact`, or `fast` to let fused ops keep f32 and approximate division.
        shapes: the shapes of inputs whose extents the model leaves open, by name.
        symbols: reserved for dynamic shapes; every extent must be pinned for now.
        dtype: `f16` or `bf16`, to compute in. Inputs and outputs keep their types.
        plan: a file from `rocfuse explain --save-plan`, whose groups replace the planner's.
    """
    target, fast = architecture(arch), kernels.is_fast(numerics)
    _require_types(fusion, shapes, symbols, dtype)
    if symbols:
        raise Error("dynamic shapes are not supported: pin each input with shapes=")
    if not isinstance(plan, str | os.PathLike | None):
        raise Error(f"plan must be the path of a plan file, not a {type(plan).__name__}")
    pool.warm_up()
    with mlir.new_context() as context, ir.Location.unknown():
        model = read_source(source, context, shapes)
        module, function = model.module, _entry(model.module.operation)
        _require_shapes(function, shapes or {})
        _require_supported(function)
        names = (dispatch.symbol(function),)
        for step in _before_planning(target.name, dtype, names):
            step.run(module)
        plan_path = None if plan is None else Path(plan)
        fuse = Fuse(target.name, fusion, names, plan_path, merge_siblings=False)
        decisions = fuse.run_and_explain(module)
        AssignLayouts().run(module)
        AssignPerfConfig(target.name).run(module)
        kernels.merge_identical(module.operation)
        options = {"fusion": fusion, "numerics": numerics, "dtype": dtype}
        return assemble(function, target.name, fast, model.folder, {"options": options}, decisions)


def _require_types(fusion: object, shapes: object, symbols: object, dtype: object) -> None:
    if not isinstance(fusion, str) or fusion not in PLANNERS:
        raise Error(f"unknown fusion planner '{fusion}'; known: {', '.join(PLANNERS)}")
    if not isinstance(dtype, str | None):
        raise Error(f"dtype must be 'f16' or 'bf16', not {dtype!r}")
    for name, given in {"shapes": shapes, "symbols": symbols}.items():
        if not isinstance(given, Mapping | None):
            raise Error(f"{name} must be a mapping from names, not a {type(given).__name__}")


def _before_planning(arch: str, dtype: str | None, functions: tuple[str, ...]) -> list[Pass]:
    """Every rewrite that can change a bit is here, so that it is the same for all planners."""
    return [
        Simplify(functions=functions),
        MergeSiblings(functions=functions),
        SplitRows(arch=arch, functions=functions),
        *([] if dtype is None else [Narrow(dtype=dtype, functions=functions)]),
        Simplify(functions=functions),
        PackWeights(functions=functions),
    ]


def _entry(module: ir.Operation) -> ir.Operation:
    functions = [op for op in dispatch.functions_in(module) if not dispatch.is_kernel(op)]
    named = [op for op in functions if dispatch.symbol(op) == "main_graph"]
    if len(named or functions) != 1:
        raise mlir.error_at(module.location, "the module has no function named 'main_graph'")
    [function] = named or functions
    if len(function.regions[0].blocks) != 1:
        raise mlir.error_at(function.location, "the model's function must have exactly one block")
    return function


def _require_shapes(function: ir.Operation, shapes: Shapes) -> None:
    inputs = {name: mlir.type_of(value) for name, value in graph_inputs(function).items()}
    for name, tensor in inputs.items():
        if not tensor.is_static:
            raise mlir.error_at(function.location, f"input '{name}' has the dynamic shape {tensor}")
    for name, shape in shapes.items():
        if name not in inputs:
            raise Error(f"the model has no input '{name}'; it has {', '.join(inputs)}")
        try:
            extents = tuple(map(operator.index, shape))
        except TypeError:
            raise Error(f"the shape given for '{name}' is not a sequence of integers") from None
        if extents != inputs[name].shape:
            raise Error(f"input '{name}' is a {inputs[name]}, and cannot be {list(extents)}")


def _require_supported(function: ir.Operation) -> None:
    """One error names every kind of op that the results need and that cannot be compiled."""
    refused: dict[str, Error] = {}
    defined = {dispatch.symbol(kernel) for kernel in dispatch.kernels_in(function.parent)}

    def inputs(value: ir.Value) -> list[ir.Value]:
        op = mlir.defining_op(value)
        if op is None or op.name in ("tensor.empty", *constants.CONSTANT_OPS):
            return []
        if not dispatch.is_dispatch(op):
            try:
                return table.view(op).data_inputs()
            except Unsupported as error:
                refused.setdefault(error.message, error)
                return [x for x in op.operands if isinstance(x.type, ir.ShapedType)]
        if dispatch.callee(op) not in defined:
            raise mlir.error_at(op.location, f"the module has no kernel '{dispatch.callee(op)}'")
        return dispatch.inputs_of(op)

    *ops, terminator = mlir.ops_in(mlir.body_of(function))
    launched = (result for op in ops if dispatch.is_dispatch(op) for result in op.results)
    needed = list(bottom_up([*terminator.operands, *launched], inputs))
    if refused:
        first, *others = reversed(refused.values())
        raise Error("\n".join([first.message, *map(str, others)]), first.where)
    for value in needed:
        mlir.type_of(value)
