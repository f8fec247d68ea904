"""From a module of dispatches to a Program: names, buffers, launches and weights."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rocfuse import mlir
from rocfuse.dialects import dispatch, table
from rocfuse.explain.explanation import explanation
from rocfuse.lowering.jobs import Compiled
from rocfuse.lowering.kernel_graph import KernelGraph
from rocfuse.mlir import ir
from rocfuse.passes import kernels
from rocfuse.passes.fusion.decisions import Decisions
from rocfuse.passes.fusion.profile import work_of
from rocfuse.passes.pack_weights import is_constant
from rocfuse.passes.weights import WeightTable
from rocfuse.passes.workspace import Lifetime, plan_workspace
from rocfuse.runtime.manifest import Buffer, Kernel, Launch, Manifest
from rocfuse.runtime.program import Program
from rocfuse.targets.cost import Work


def graph_inputs(function: ir.Operation) -> dict[str, ir.Value]:
    arguments = list(mlir.body_of(function).arguments)
    numbers = [n for n, value in enumerate(arguments) if str(value.type) != table.CONTEXT_TYPE]
    names = _names(function, "arg_attrs", numbers, "input", set())
    return dict(zip(names, (arguments[n] for n in numbers)))


def _names(
    function: ir.Operation, attribute: str, numbers: list[int], stem: str, taken: set[str]
) -> list[str]:
    """The `onnx.name`s, or `input0`, `input1` and so on. One used twice gets a suffix."""
    names = []
    for count, number in enumerate(numbers):
        known = function.attributes[attribute][number] if attribute in function.attributes else {}
        given = known["onnx.name"] if "onnx.name" in known else None  # noqa: SIM401
        name = given.value if isinstance(given, ir.StringAttr) and given.value else f"{stem}{count}"
        names.append(_fresh(name, taken))
    return names


def _fresh(stem: str, taken: set[str]) -> str:
    name, suffix = stem, 0
    while name in taken:
        name = f"{stem}.{(suffix := suffix + 1)}"
    taken.add(name)
    return name


def _storage(value: ir.Value) -> ir.Value:
    """The value that owns the bytes, behind any reshapes."""
    while (op := mlir.defining_op(value)) is not None and op.name in table.TABLE:
        if not table.TABLE[op.name].is_reshape:
            break
        value = op.operands[0]
    return value


def assemble(
    function: ir.Operation,
    arch: str,
    fast: bool,
    folder: Path | None,
    notes: Mapping[str, Any],
    decisions: Decisions,
) -> Program:
    """`function` holds dispatches, constants, packed ops and reshapes, and nothing else."""
    *ops, terminator = mlir.ops_in(mlir.body_of(function))
    calls = [op for op in ops if _launches(op)]
    used = {dispatch.callee(op) for op in calls}
    functions = [k for k in dispatch.kernels_in(function.parent) if dispatch.symbol(k) in used]
    compiled = dict(zip(map(dispatch.symbol, functions), kernels.compile_all(functions, fast=fast)))

    inputs = graph_inputs(function)
    results = list(terminator.operands)
    taken = set(inputs)
    outputs = dict(
        zip(_names(function, "res_attrs", [*range(len(results))], "output", taken), results)
    )
    buffers = {n: Buffer(n, "input", mlir.type_of(value)) for n, value in inputs.items()}
    buffers |= {n: Buffer(n, "output", mlir.type_of(value)) for n, value in outputs.items()}
    names = {_storage(value): name for name, value in (*outputs.items(), *inputs.items())}

    arguments = [[*map(_storage, dispatch.inputs_of(op)), *op.results] for op in calls]
    weights = WeightTable((v for args in arguments for v in args if is_constant(v)), folder, taken)
    names |= weights.names
    buffers |= {n: Buffer(n, "weight", mlir.type_of(value)) for value, n in weights.names.items()}
    taken |= {*buffers, *weights.parameters, *weights.literals, *(s.result for s in weights.steps)}

    lifetimes: dict[str, Lifetime] = {}
    for number, values in enumerate(arguments):
        for value in values:
            if value not in names:
                name = names[value] = _fresh(f"%{len(lifetimes)}", taken)
                buffers[name] = Buffer(name, "workspace", mlir.type_of(value))
                lifetimes[name] = Lifetime(buffers[name].type.bytes, number, number)
            elif names[value] in lifetimes:
                lifetimes[names[value]] = replace(lifetimes[names[value]], last=number)
    offsets, workspace_bytes = plan_workspace(lifetimes)
    buffers |= {name: replace(buffers[name], offset=offset) for name, offset in offsets.items()}

    manifest = Manifest(
        arch,
        buffers,
        workspace_bytes,
        {dispatch.symbol(k): _kernel(k, compiled[dispatch.symbol(k)]) for k in functions},
        tuple(
            _launch(op, [names[value] for value in values], compiled[dispatch.callee(op)])
            for op, values in zip(calls, arguments)
        ),
        weights.parameter_types,
        tuple(weights.steps),
        notes,
    )
    [graph] = decisions.graphs
    unfused = [edge.record() for edge in decisions.unfused]
    origins = [decisions.origins[op.results[0]] for op in calls]
    work = {dispatch.symbol(kernel): _arithmetic(kernel) for kernel in functions}
    manifest = replace(manifest, explanation=explanation(manifest, graph, unfused, origins, work))
    return Program(manifest, weights.parameters, weights.literals)


def _launches(op: ir.Operation) -> bool:
    return dispatch.is_dispatch(op) and any(mlir.type_of(result).size for result in op.results)


def _arithmetic(function: ir.Operation) -> Work:
    return sum((work_of(member.op) for member in KernelGraph.of(function).members), Work())


def _kernel(function: ir.Operation, compiled: Compiled) -> Kernel:
    assert compiled.facts and compiled.resources
    graph, lds_bytes = KernelGraph.of(function), compiled.resources.lds_bytes
    return Kernel(
        dispatch.symbol(function),
        graph.kind,
        tuple(member.op.name for member in graph.members),
        function.attributes[dispatch.PERF_CONFIG].value,
        compiled.facts.index_bits,
        replace(compiled.resources, lds_bytes=lds_bytes + compiled.facts.dynamic_lds_bytes),
        compiled.binary,
        kernels.source_of(function),
        compiled.target_ir,
        compiled.cubin,
    )


def _launch(op: ir.Operation, args: list[str], compiled: Compiled) -> Launch:
    facts = compiled.facts
    assert facts
    return Launch(
        dispatch.callee(op),
        (facts.grid, 1, 1),
        (facts.block, 1, 1),
        tuple(args),
        tuple(args[len(args) - len(op.results) :]),
        facts.bytes_read,
        facts.bytes_written,
        facts.dynamic_lds_bytes,
    )
