"""The passes that take a model to a Program."""

from contextlib import suppress
from functools import partial

from rocfuse import mlir
from rocfuse.dialects import constants, control, dispatch, host, table
from rocfuse.dialects.definition import Unsupported
from rocfuse.dialects.interface import graph_inputs
from rocfuse.dialects.symbols import symbols_of
from rocfuse.dialects.syntax.unknown import is_opaque
from rocfuse.driver.assembly import assemble
from rocfuse.driver.options import Options
from rocfuse.driver.persistent import with_persistent_kernel
from rocfuse.frontends import host_ops
from rocfuse.frontends.hip import expansions, onnx_ops
from rocfuse.frontends.model import Model
from rocfuse.frontends.open_extents.naming import Shapes, has_unnamed_extents
from rocfuse.frontends.pinned import with_shapes_of
from rocfuse.frontends.sources import (
    Rows,
    convert_foreign,
    name_open_extents,
    pin_inputs,
    read_source,
)
from rocfuse.frontends.symbols import Ranges
from rocfuse.lowering.codegen import pool
from rocfuse.mlir import ir
from rocfuse.passes import convert_to_host
from rocfuse.passes.assign_layouts import AssignLayouts
from rocfuse.passes.assign_perf_config import AssignPerfConfig
from rocfuse.passes.choose_recurrence import ChooseRecurrence
from rocfuse.passes.commit_state import CommitState
from rocfuse.passes.even_workgroups import EvenWorkgroups
from rocfuse.passes.expand import ExpandAttention, ExpandOnnx, ExpandQuantized
from rocfuse.passes.fuse import Fuse
from rocfuse.passes.fusion.decisions import source_fingerprint
from rocfuse.passes.guard_checks import GuardChecks
from rocfuse.passes.infra import kernels, leftovers
from rocfuse.passes.infra.base import Pass
from rocfuse.passes.infra.spills import without_spills
from rocfuse.passes.legalize_kernels import LegalizeKernels
from rocfuse.passes.merge_siblings import MergeSiblings
from rocfuse.passes.narrow import Narrow
from rocfuse.passes.pack_weights import PackWeights
from rocfuse.passes.record_faults import RecordFaults
from rocfuse.passes.simplify import Simplify
from rocfuse.passes.specialize_one_token import SpecializeOneToken
from rocfuse.passes.split_rows import SplitRows
from rocfuse.passes.update_in_place import UpdateInPlace
from rocfuse.runtime.program import Program
from rocfuse.storage.cache import Cache
from rocfuse.storage.lookups import Answers, Lookups
from rocfuse.storage.records import kernel_digest
from rocfuse.support.choices import PLANNERS
from rocfuse.support.errors import Error
from rocfuse.support.progress import Progress
from rocfuse.support.traversal import bottom_up
from rocfuse.types.limits import DEEPEST_CONTROL_FLOW

_REPORTED_OPTIONS = ("fusion", "numerics", "dtype", "recurrence")
_OPS_TO_A_WORKER = 32
"""This is about one kernel's worth, counting constants and destinations."""


def build(
    model: Model, options: Options, cache: Cache | None, progress: Progress
) -> tuple[Program, Answers]:
    """The Program, and what the tuning database said. `cache` is for its kernels."""
    arch, numerics, rows = options.arch, options.numerics, host_ops.rows_by_name(options.ops)
    with mlir.new_context() as context, ir.Location.unknown():
        module = read_source(model, context, options.shapes, options.symbols, options.values)
        function = _entry(module.operation)
        pool.warm_up(len(mlir.body_of(function).operations) // _OPS_TO_A_WORKER)
        if not model.is_onnx:
            onnx_ops.pass_seed(function)
            shapes = with_shapes_of(options.values, options.shapes)
            _name_extents(function, rows, shapes, options.symbols)
            convert_foreign(function, rows)
            _require_one_range_each(function)
            pin_inputs(function, options.values)
        _require_shapes(function, options)
        functions = _with_bodies(function)
        for each in functions:
            _require_supported(each)
        names = (dispatch.symbol(function),)
        source = source_fingerprint(functions, options.dtype)
        progress("Rewriting", 0, 0)
        for step in _before_planning(options, names):
            step.run(module)
        progress("Fusing", 0, 0)
        planner = options.fusion if options.fusion in PLANNERS else "graph"
        fuse = Fuse(arch, planner, names, options.plan, merge_siblings=False)
        decisions = fuse.run_and_explain(module, source)
        progress("Choosing configs", 0, 0)
        AssignLayouts().run(module)
        RecordFaults().run(module)
        CommitState(arch, names).run_and_explain(module, decisions.origins)
        ChooseRecurrence(options.recurrence).run(module)
        SpecializeOneToken(planner == "graph").run_and_explain(module, decisions.origins)
        assignment = AssignPerfConfig(arch, numerics).run_and_explain(module, cache)
        leftovers.warn(AssignPerfConfig.name, assignment.left)
        kernels.merge_identical(module.operation)
        key = kernel_digest((source, options.symbols, options.state), numerics, False, "")
        fusion = options.fusion or _tuned_fusion(assignment.lookups, arch, key)
        if is_persistent := fusion == "persistent":
            EvenWorkgroups(tuple(assignment.given)).run(module)
        reported = {name: getattr(options, name) for name in _REPORTED_OPTIONS}
        reported["fusion"] = fusion
        notes = {"options": reported, "tuning_key": key, "kernels": assignment.notes}
        fast = kernels.is_fast(numerics)
        generate = partial(kernels.compile_all, fast=fast, cache=cache, progress=progress)
        generate = partial(without_spills, generate, assignment.defaulted)
        stages = convert_to_host.plan(functions, generate, assignment.given)
        join = partial(with_persistent_kernel, fast=fast, cache=cache) if is_persistent else None
        program = assemble(functions, stages, arch, model, notes, decisions, join)
        return program, assignment.lookups.answers


def _tuned_fusion(lookups: Lookups, arch: str, key: str) -> str:
    is_faster = [entry.config for entry in lookups.find(arch, key)][:1] == ["persistent"]
    return "persistent" if is_faster else "graph"


def _before_planning(options: Options, functions: tuple[str, ...]) -> list[Pass]:
    """Every rewrite that can change a bit is here, so that it is the same for all planners."""
    arch, dtype, ranged = options.arch, options.dtype, tuple(options.symbols)
    state = UpdateInPlace(
        (*options.state,), (*options.state.values(),), ranged=ranged, functions=functions
    )
    return [
        LegalizeKernels(),
        ExpandOnnx(functions=functions),
        ExpandAttention(functions=functions),
        ExpandQuantized(functions=functions),
        state,
        GuardChecks(functions=functions),
        Simplify(before_f16=dtype == "f16", functions=functions),
        MergeSiblings(functions=functions),
        *([] if dtype is None else [Narrow(dtype=dtype, functions=functions)]),
        SplitRows(arch=arch, functions=functions),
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


def _with_bodies(entry: ir.Operation) -> list[ir.Operation]:
    """The model's function, and then its branches and loop bodies, level by level."""
    named = {dispatch.symbol(x): x for x in dispatch.functions_in(entry.parent)}
    found, level = {dispatch.symbol(entry): entry}, [entry]
    for _ in range(DEEPEST_CONTROL_FLOW + 1):
        callers, level = level, []
        for name in (name for caller in callers for name in dispatch.bodies_of(caller)):
            if name in found or len(named[name].regions[0].blocks) != 1:
                complaint = f"the body '{name}' must have one block and one caller"
                raise mlir.error_at(named[name].location, complaint)
            level.append(found.setdefault(name, named[name]))
    for body in level:
        complaint = f"branches and loops nest more than {DEEPEST_CONTROL_FLOW} deep"
        raise mlir.error_at(body.location, complaint)
    return list(found.values())


def _name_extents(function: ir.Operation, rows: Rows, shapes: Shapes, ranges: Ranges) -> None:
    inputs = graph_inputs(function)
    types = filter(None, (mlir.describe(value.type) for value in inputs.values()))
    if ranges or any(not x.is_static or (x.symbols and shapes) for x in types):
        before = {symbol.name for symbol in symbols_of(function)}
        name_open_extents(function, rows, shapes, ranges, may_read_back=True)
        _require_no_kernel_uses(before - {x.name for x in symbols_of(function)}, function.parent)
    elif has_unnamed_extents(function):
        with suppress(Error):  # the ops that are left are refused if the results need them
            name_open_extents(function, rows, {}, {}, may_read_back=True)


def _require_no_kernel_uses(pinned: set[str], module: ir.Operation) -> None:
    """Refuse to pin a kernel's symbol, as its variants were made for the whole range."""
    for kernel in dispatch.kernels_in(module) if pinned else ():
        if used := sorted(pinned & {symbol.name for symbol in symbols_of(kernel)}):
            complaint = f"cannot pin {used[0]!r}, which kernel '{dispatch.symbol(kernel)}' takes"
            raise mlir.error_at(kernel.location, f"{complaint}: pin the model before it is fused")


def _require_one_range_each(function: ir.Operation) -> None:
    """A run is held to the inputs' ranges, and a kernel relies on those of its own ops."""
    types = filter(None, (mlir.describe(value.type) for value in graph_inputs(function).values()))
    declared = {symbol.name: symbol for tensor in types for symbol in tensor.symbols}
    for symbol in symbols_of(function) if declared else ():
        if (own := declared.get(symbol.name, symbol)) != symbol:
            raise Error(f"symbol {own.name!r} has two ranges: {own.key} and {symbol.key}")


def _require_shapes(function: ir.Operation, options: Options) -> None:
    inputs = {name: mlir.type_of(value) for name, value in graph_inputs(function).items()}
    for name, shape in options.shapes.items():
        if name in options.values:
            continue
        if name not in inputs:
            raise Error(f"the model has no input '{name}'; it has {', '.join(inputs)}")
        if tuple(shape) != inputs[name].shape:
            raise Error(f"input '{name}' is a {inputs[name]}, and cannot be {list(shape)}")


def _require_supported(function: ir.Operation) -> None:
    """One error names every kind of op that the results need and that cannot be compiled."""
    refused: dict[str, Error] = {}
    defined = {dispatch.symbol(kernel) for kernel in dispatch.kernels_in(function.parent)}

    def inputs(value: ir.Value) -> list[ir.Value]:
        op = mlir.defining_op(value)
        if op is None or op.name in (
            *constants.EMPTY_OPS,
            *constants.CONSTANT_OPS,
            *control.PREFIXES,
        ):
            return []
        if not dispatch.is_dispatch(op):
            try:
                if op.name in expansions.RULES:
                    return list(expansions.expansion(op).arguments.values())
                return table.view(op).data_inputs()
            except Unsupported as error:
                refused.setdefault(error.message, error)
                return [x for x in op.operands if isinstance(x.type, ir.ShapedType)]
        for name, _ in dispatch.variants(op):
            if name not in defined:
                raise mlir.error_at(op.location, f"the module has no kernel '{name}'")
        return dispatch.inputs_of(op)

    *ops, terminator = mlir.ops_in(mlir.body_of(function))
    launched = (result for op in ops if dispatch.is_dispatch(op) for result in op.results)
    read = (x for op in ops if op.name in host.DEFINES_SYMBOLS for x in op.operands)
    needed = list(bottom_up([*terminator.operands, *launched, *read], inputs))
    # Nothing says that an unknown op has no effects, so it counts even if its results are unused.
    for op in reversed(mlir.ops_within(function)):
        if is_opaque(op):
            try:
                (expansions.expansion if op.name in expansions.RULES else table.view)(op)
            except Unsupported as error:
                refused.setdefault(error.message, error)
    if refused:
        first, *others = reversed(refused.values())
        raise Error("\n".join([first.message, *map(str, others)]), first.where)
    for value in needed:
        mlir.type_of(value)
