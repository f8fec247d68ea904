"""What a manifest says of each compiled kernel."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.dialects.definition import Kind
from rocfuse.dialects.perf_config import RecurrenceConfig
from rocfuse.dialects.symbols import substitute_in
from rocfuse.explain.records import Origin, RecurrencePath, SourceGraph
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.lower import Facts, config_of
from rocfuse.mlir import ir
from rocfuse.passes.choose_recurrence import recurrence_path
from rocfuse.passes.fusion.profile import work_of
from rocfuse.passes.host.steps import KernelStep
from rocfuse.passes.infra import kernels
from rocfuse.runtime.format.manifest import ArgumentSize, Declaration, Kernel, KernelKind
from rocfuse.targets.cost import Work
from rocfuse.types import limits
from rocfuse.types.extents.symbolic import Symbolic, bounds
from rocfuse.types.extents.values import substitute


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
        declaration_of(facts),
    )


def declaration_of(facts: Facts) -> Declaration:
    sizes = (
        ArgumentSize(min(bounds(n)[1], limits.MOST_TENSOR_BYTES), isinstance(n, Symbolic))
        for n in facts.sizes
    )
    grid = None if isinstance(facts.grid, Symbolic) else facts.grid
    return Declaration(grid, facts.block, tuple(sizes))
