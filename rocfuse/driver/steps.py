"""A function's dispatches as launches of compiled kernels, and what a manifest says of each."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.dialects.definition import Kind
from rocfuse.dialects.perf_config import RecurrenceConfig
from rocfuse.dialects.symbols import substitute_in
from rocfuse.explain.records import Origin, RecurrencePath, SourceGraph
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.codegen.jobs import Compiled
from rocfuse.lowering.lower import Facts, config_of
from rocfuse.mlir import ir
from rocfuse.passes.choose_recurrence import per_step_twin, recurrence_path
from rocfuse.passes.fusion.profile import work_of
from rocfuse.passes.infra import kernels
from rocfuse.runtime.format.manifest import Kernel, KernelKind
from rocfuse.runtime.format.template import LaunchForm, formula
from rocfuse.targets.cost import Work
from rocfuse.types.extents.symbolic import possibly
from rocfuse.types.extents.values import substitute

Generate = Callable[[Sequence[ir.Operation]], list[Compiled]]
"""The code of kernel functions."""


@dataclass(frozen=True)
class KernelStep:
    """A kernel and its launches in a row. A dispatch may follow it up with a second kernel."""

    op: ir.Operation
    function: ir.Operation
    compiled: Compiled

    @property
    def facts(self) -> Facts:
        assert self.compiled.facts is not None
        return self.compiled.facts

    @property
    def is_follow_up(self) -> bool:
        return self.facts.name != dispatch.symbol(self.function)


@dataclass(frozen=True)
class Choice:
    """One of a dispatch's variants, with the expressions that must be >= 0 for it to apply."""

    guard: tuple[int, ...]
    steps: tuple[KernelStep, ...]


Calls = list[tuple[ir.Operation, list[Choice]]]
"""A function's dispatches in order, each with its variants."""


def compiled_dispatches(function: ir.Operation, generate: Generate) -> Calls:
    ops = filter(_launches, mlir.ops_in(mlir.body_of(function)))
    calls = [(op, dispatch.variants(op)) for op in ops]
    used = {name for _, variants in calls for name, _ in variants}
    functions = [k for k in dispatch.kernels_in(function.parent) if dispatch.symbol(k) in used]
    compiled = generate(functions)
    by_name = {dispatch.symbol(kernel): (kernel, code) for kernel, code in zip(functions, compiled)}

    return [
        (op, [_choice(op, guard, *by_name[name]) for name, guard in variants])
        for op, variants in calls
    ]


def _choice(op: ir.Operation, guard: Sequence[int], kernel: ir.Operation, code: Compiled) -> Choice:
    steps = tuple(KernelStep(op, kernel, part) for part in (code, code.follow_up) if part)
    return Choice((*guard, *(slack for step in steps for slack in step.facts.guard)), steps)


def per_step_dispatches(calls: Calls, generate: Generate, given: Container[str]) -> Calls | None:
    """The calls with each cooperative recurrence launched per step. None if there is none.

    The kernels in `given` have the config that the user asked for, and keep it.
    """
    steps = (step for _, choices in calls for choice in choices for step in choice.steps)
    cooperative = {x.facts.name: x.function for x in steps if x.facts.cooperative}
    twins = {name: per_step_twin(x) for name, x in cooperative.items() if name not in given}
    if not twins:
        return None
    compiled = dict(zip(twins, generate(list(twins.values()))))

    def per_step(op: ir.Operation, choice: Choice) -> Choice:
        name = choice.steps[0].facts.name
        return _choice(op, choice.guard, twins[name], compiled[name]) if name in twins else choice

    return [(op, [per_step(op, choice) for choice in choices]) for op, choices in calls]


def _launches(op: ir.Operation) -> bool:
    sizes = (mlir.type_of(result).size for result in op.results)
    return dispatch.is_dispatch(op) and any(possibly(size != 0) for size in sizes)


def arithmetic_of(step: KernelStep, graph: KernelGraph, values: Mapping[str, int]) -> Work:
    """The work of one launch. A variant's own typical values may differ from `values`."""
    if step.is_follow_up:
        return Work()
    if not values:
        work = _work_of_members(graph)
    else:
        with mlir.located(step.function.location), ir.InsertionPoint(step.function):
            pinned = step.function.clone().operation
        substitute_in(pinned, values)
        work = _work_of_members(KernelGraph.of(pinned))
        pinned.erase()
    launches = substitute(step.facts.workspace.launches, values)
    return replace(work, instructions=work.instructions / launches)


def _work_of_members(graph: KernelGraph) -> Work:
    work, known = Work(), {}
    for op in (member.op for member in graph.members):
        # Counting an op's instructions means emitting it, and a long chain has few distinct ops.
        is_pointwise = op.kind is Kind.POINTWISE
        key = (op.name, repr(op.attributes), *op.types, op.result) if is_pointwise else id(op)
        if key not in known:
            known[key] = work_of(op)
        work += known[key]
    return work


def recurrence_paths(
    launched: Iterable[tuple[KernelStep, Origin]], graph: SourceGraph, values: Mapping[str, int]
) -> list[RecurrencePath]:
    recurrent = {op.id for op in graph.ops if op.kind == Kind.RECURRENCE.value}
    paths = []
    for step, origin in launched:
        config = None if step.is_follow_up else config_of(step.function)
        if isinstance(config, RecurrenceConfig):
            # A dispatch that the model came with is one op to the planner.
            id = next((id for id in origin.source_ops if id in recurrent), origin.source_ops[0])
            path = recurrence_path(id, step.function, config)
            paths.append(replace(path, barriers=substitute(path.barriers, values)))
    return paths


def _kind(step: KernelStep, graph: KernelGraph) -> KernelKind:
    """A recurrence that is launched for each step counts as a matrix-vector product and a copy."""
    if graph.recurrence is None or step.facts.workspace.partials is None:
        return graph.kind
    return "reduction" if step.facts.has_follow_up else "elementwise"


def kernel_of(step: KernelStep, graph: KernelGraph) -> Kernel:
    compiled, facts = step.compiled, step.facts
    assert compiled.resources is not None
    lds_bytes = compiled.resources.lds_bytes + facts.dynamic_lds_bytes
    return Kernel(
        facts.name,
        _kind(step, graph),
        tuple(member.op.name for member in graph.members),
        step.function.attributes[dispatch.PERF_CONFIG].value,
        facts.index_bits,
        replace(compiled.resources, lds_bytes=lds_bytes),
        compiled.binary,
        kernels.source_of(step.function),
        compiled.target_ir,
        compiled.cubin,
    )


def launch_form(
    facts: Facts,
    inputs: Iterable[str],
    outputs: Iterable[str],
    partials: Iterable[str],
    faults: str | None = None,
) -> LaunchForm:
    """The launch of a kernel on these buffers. One with a follow-up leaves the outputs to that."""
    return LaunchForm(
        facts.name,
        formula(facts.grid),
        facts.block,
        tuple(inputs),
        () if facts.has_follow_up else tuple(outputs),
        tuple(partials),
        formula(facts.workspace.flags),
        formula(facts.workspace.launches),
        tuple(map(formula, facts.scalars)),
        formula(facts.bytes_read),
        formula(facts.bytes_written),
        facts.dynamic_lds_bytes,
        facts.cooperative,
        faults,
    )
