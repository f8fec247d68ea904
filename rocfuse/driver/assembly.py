"""From a module of dispatches to a Program: its host program, kernels, weights and explanation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rocfuse.dialects import control, dispatch
from rocfuse.dialects.graph import is_weight
from rocfuse.dialects.interface import broadcasting_of
from rocfuse.driver.host_program import HostProgram, interface_of, values_read
from rocfuse.driver.kernel_facts import arithmetic_of, kernel_of, recurrence_paths
from rocfuse.driver.weights import WeightTable, baked_weights
from rocfuse.explain.explanation import explanation
from rocfuse.frontends.model import Model
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.mlir import ir
from rocfuse.passes import convert_to_host
from rocfuse.passes.fusion.decisions import Decisions
from rocfuse.passes.host.stages import StagePlan
from rocfuse.passes.host.steps import CompiledDispatch
from rocfuse.passes.plan_buffers import PlanBuffers
from rocfuse.runtime.format.manifest import Manifest
from rocfuse.runtime.format.template import Template
from rocfuse.runtime.program import Program
from rocfuse.runtime.shapes.resolving import Resolver


def assemble(
    functions: Sequence[ir.Operation],
    stages: Sequence[list[StagePlan]],
    arch: str,
    model: Model,
    notes: Mapping[str, Any],
    decisions: Decisions,
    join: Callable[[Manifest, Template], Manifest] | None,
) -> Program:
    """Convert the model's function, and its bodies, to a host program, and gather what it needs.

    `join` adds a persistent kernel.
    """
    function, names = functions[0], list(map(dispatch.symbol, functions))
    dispatches = list(_in_order(names[0], dict(zip(names, stages))))
    origins = [decisions.origins[compiled.op.results[0]] for compiled in dispatches]
    graph = decisions.whole_graph()
    for each, own in zip(functions, stages):
        convert_to_host.convert(each, own)
    PlanBuffers(tuple(names), overlapping=join is not None).run(function.parent)

    taken = {name for side in interface_of(function) for name in side}
    read = (value for each in functions for value in values_read(each))
    weights = WeightTable(filter(is_weight, read), model, taken)
    taken |= {*weights.names.values(), *weights.parameters, *weights.literals}
    host = HostProgram(functions, weights.names, taken | {step.result for step in weights.steps})
    choices = [choice for compiled in dispatches for choice in compiled.choices]
    choices += [choice.fallback for choice in choices if choice.fallback]
    steps = {step.facts.name: step for choice in choices for step in choice.steps}
    graphs = {name: KernelGraph.of(step.function) for name, step in steps.items()}
    unplanned = Manifest(
        arch,
        host.buffers,
        0,
        {name: kernel_of(step, graphs[name]) for name, step in steps.items()},
        (),
        weights.parameter_types,
        tuple(weights.steps),
        notes,
        baked_weights(function.parent),
        checks=host.checks or None,
        broadcasting=broadcasting_of(function),
        state=host.state or None,
    )
    template = host.template
    plan = Resolver(unplanned, template).at(template.typical)
    is_fixed = not template.symbols and len(template.stages) == 1
    manifest = replace(
        plan.manifest, template=None if is_fixed else template, fallback=host.fallback
    )
    manifest = join(manifest, template) if join else manifest

    unfused = [edge.record() for edge in decisions.unfused]
    origins = [origins[number] for number in plan.dispatches]
    kernels = [launch.kernel for launch in manifest.launches]
    work = {k: arithmetic_of(steps[k], graphs[k], plan.values) for k in dict.fromkeys(kernels)}
    launched = {(n, k): (steps[k], x) for n, k, x in zip(plan.dispatches, kernels, origins)}
    paths = recurrence_paths(launched.values(), graph, plan.values)
    explained = explanation(manifest, graph, unfused, origins, work, paths)
    manifest = replace(manifest, explanation=explained)
    return Program(manifest, weights.parameters, weights.literals)


def _in_order(name: str, stages: Mapping[str, list[StagePlan]]) -> Iterator[CompiledDispatch]:
    """As the template has them: a body's dispatches follow those of the stage that calls it."""
    for stage in stages[name]:
        yield from stage.dispatches
        for op in filter(control.is_control, stage.waits):
            for call in control.calls_of(op):
                yield from _in_order(call.body, stages)
