"""From a module of dispatches to a Program: names, buffers, launches and weights."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, starmap
from typing import Any

from rocfuse import mlir
from rocfuse.dialects import dispatch, table
from rocfuse.dialects.graph import is_weight
from rocfuse.dialects.interface import fresh, graph_inputs, names_in
from rocfuse.driver.steps import (
    Calls,
    Choice,
    Generate,
    KernelStep,
    arithmetic_of,
    compiled_dispatches,
    kernel_of,
    launch_form,
    per_step_dispatches,
    recurrence_paths,
)
from rocfuse.driver.weights import WeightTable, baked_weights
from rocfuse.explain.explanation import explanation
from rocfuse.frontends.model import Model
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.mlir import ir
from rocfuse.passes.fusion.decisions import Decisions
from rocfuse.runtime.format.manifest import Buffer, Check, Manifest, Role
from rocfuse.runtime.format.template import (
    Dispatch,
    LaunchForm,
    LaunchVariant,
    Template,
    TypeForm,
    formula,
)
from rocfuse.runtime.program import Program
from rocfuse.runtime.shapes.formulas import ShapeExpressions
from rocfuse.runtime.shapes.resolving import resolve
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import symbols_in


def _storage(value: ir.Value) -> ir.Value:
    """The value that owns the bytes, behind any reshapes."""
    while (op := mlir.defining_op(value)) is not None and op.name in table.TABLE:
        if not table.TABLE[op.name].is_reshape:
            break
        value = op.operands[0]
    return value


class _Buffers:
    """Gives every value that a launch touches a named buffer."""

    def __init__(self, function: ir.Operation, ops: Sequence[ir.Operation], model: Model) -> None:
        inputs = graph_inputs(function)
        results = list(mlir.ops_in(mlir.body_of(function))[-1].operands)
        self._taken = set(inputs)
        names = names_in(function, "res_attrs", [*range(len(results))], "output", self._taken)
        outputs = dict(zip(names, results))
        read = (_storage(value) for op in ops for value in dispatch.inputs_of(op))
        self.weights = WeightTable(filter(is_weight, read), model, self._taken)
        weights = {name: value for value, name in self.weights.names.items()}
        roles: dict[Role, dict[str, ir.Value]] = {
            "input": inputs,
            "output": outputs,
            "weight": weights,
        }
        self.outside_workspace = {
            name: Buffer(name, role, mlir.type_of(value).typical)
            for role, values in roles.items()
            for name, value in values.items()
        }
        self._names: dict[Hashable, str] = {
            **{_storage(value): name for name, value in (*outputs.items(), *inputs.items())},
            **self.weights.names,
        }
        self._taken |= {*self.outside_workspace, *self.weights.parameters, *self.weights.literals}
        self._taken |= {step.result for step in self.weights.steps}
        self._interface = {name: mlir.type_of(x) for name, x in (inputs | outputs).items()}
        self._workspace: dict[str, TensorType] = {}
        self._flags = fresh("%flags", self._taken)
        self.checks: dict[str, tuple[Check, ...]] = {}
        self._faults: dict[ir.Value, str] = {}
        for op in ops:
            if checks := tuple(starmap(Check, dispatch.checks_of(op))):
                name = fresh(f"%faults{len(self.checks)}", self._taken)
                self._faults[op.results[0]], self.checks[name] = name, checks
                words = TensorType((len(checks),), DType.I64)
                self.outside_workspace[name] = Buffer(name, "faults", words)

    def template(self, calls: Calls) -> Template:
        dispatches = tuple(self._dispatch(op, choices) for op, choices in calls)
        types = {name: TypeForm.of(x) for name, x in (self._interface | self._workspace).items()}
        return Template(_symbols(self._interface.values()), types, self._flags, dispatches)

    def _dispatch(self, op: ir.Operation, choices: list[Choice]) -> Dispatch:
        variants = tuple(
            LaunchVariant(
                tuple(dict.fromkeys(map(formula, x.guard))), tuple(map(self._launch, x.steps))
            )
            for x in choices
        )
        return Dispatch(tuple(map(self._holding, op.results)), variants)

    def _launch(self, step: KernelStep) -> LaunchForm:
        facts, partials = step.facts, step.facts.workspace.partials
        owner = step.op.results[0], step.function
        return launch_form(
            facts,
            [self._holding(_storage(value)) for value in dispatch.inputs_of(step.op)],
            map(self._holding, step.op.results),
            () if partials is None else (self._name(owner, partials),),
            self._faults[step.op.results[0]] if facts.workspace.has_faults else None,
        )

    def _holding(self, value: ir.Value) -> str:
        return self._name(value, mlir.type_of(value))

    def _name(self, key: Hashable, tensor: TensorType) -> str:
        if key not in self._names:
            name = self._names[key] = fresh(f"%{len(self._workspace)}", self._taken)
            self._workspace[name] = tensor
        return self._names[key]


def _symbols(tensors: Iterable[TensorType]) -> tuple[Symbol, ...]:
    symbols = symbols_in(*(n for tensor in tensors for n in tensor.shape))
    for one, other in pairwise(symbols):
        if one.name == other.name:
            raise Error(f"symbol {one.name!r} has two ranges: {one.key} and {other.key}")
    return tuple(symbols)


def assemble(
    function: ir.Operation,
    arch: str,
    generate: Generate,
    model: Model,
    notes: Mapping[str, Any],
    decisions: Decisions,
) -> Program:
    """`function` holds dispatches, constants, packed ops and reshapes, and nothing else."""
    calls = compiled_dispatches(function, generate)
    buffers = _Buffers(function, [op for op, _ in calls], model)
    template = buffers.template(calls)
    given = {name for name, note in notes["kernels"].items() if note["config_origin"] == "given"}
    per_step = per_step_dispatches(calls, generate, given)
    fallback = buffers.template(per_step) if per_step else None
    choices = (choice for _, listed in (*calls, *(per_step or ())) for choice in listed)
    steps = {step.facts.name: step for choice in choices for step in choice.steps}
    graphs = {name: KernelGraph.of(step.function) for name, step in steps.items()}
    unplanned = Manifest(
        arch,
        buffers.outside_workspace,
        0,
        {name: kernel_of(step, graphs[name]) for name, step in steps.items()},
        (),
        buffers.weights.parameter_types,
        tuple(buffers.weights.steps),
        notes,
        baked_weights(function.parent),
        checks=buffers.checks or None,
    )
    plan = resolve(unplanned, template, ShapeExpressions(template).at(template.typical))
    manifest = replace(
        plan.manifest, template=template if template.symbols else None, fallback=fallback
    )

    [graph] = decisions.graphs
    unfused = [edge.record() for edge in decisions.unfused]
    origins = [decisions.origins[calls[number][0].results[0]] for number in plan.dispatches]
    kernels = [launch.kernel for launch in manifest.launches]
    work = {k: arithmetic_of(steps[k], graphs[k], plan.values) for k in dict.fromkeys(kernels)}
    launched = {(n, k): (steps[k], x) for n, k, x in zip(plan.dispatches, kernels, origins)}
    paths = recurrence_paths(launched.values(), graph, plan.values)
    explained = explanation(manifest, graph, unfused, origins, work, paths)
    manifest = replace(manifest, explanation=explained)
    return Program(manifest, buffers.weights.parameters, buffers.weights.literals)
