"""A kernel function becomes a `gpu.module`, by the schedule that its config names."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rocfuse import mlir
from rocfuse.dialects import dispatch, perf_config, state
from rocfuse.dialects.perf_config import Config, TiledConfig
from rocfuse.elements.ordered import Ordered
from rocfuse.elements.recurrence import State
from rocfuse.elements.terms import Dot, Load
from rocfuse.lowering.analysis import access
from rocfuse.lowering.analysis.index_width import index_bits
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.codegen import to_llvm
from rocfuse.lowering.emit.kernel import Kernel, Workspace, new_kernel
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families.registry import schedule_for
from rocfuse.mlir import ir
from rocfuse.runtime.format.manifest import Footprint
from rocfuse.support.errors import Error
from rocfuse.support.traversal import bottom_up
from rocfuse.targets.architectures import Architecture, architecture
from rocfuse.types.extents.extremes import at_most
from rocfuse.types.extents.symbolic import symbols_in


@dataclass(frozen=True)
class Facts:
    """What a launch and a report need to know of a lowered kernel."""

    name: str
    grid: int
    block: int
    dynamic_lds_bytes: int
    index_bits: int
    bytes_read: int
    bytes_written: int
    workspace: Workspace
    has_follow_up: bool
    """Whether a second kernel writes the results, so that this one does not take them."""
    cooperative: bool
    scalars: tuple[int, ...] = ()
    """The symbolic extents that it takes last, as i64. Its grid and sizes may be symbolic too."""
    guard: tuple[int, ...] = ()
    """The kernel is right only if each of these is >= 0. Only a narrow variant has any."""
    sizes: tuple[int, ...] = ()
    """The bytes in its inputs, its results and its partial sums."""


def _string(function: ir.Operation, name: str) -> str:
    if name not in function.attributes or not isinstance(function.attributes[name], ir.StringAttr):
        raise Error(f"kernel '{dispatch.symbol(function)}' needs a string for '{name}'")
    return str(function.attributes[name].value)


def architecture_of(function: ir.Operation) -> Architecture:
    return architecture(_string(function, dispatch.ARCH))


def config_of(function: ir.Operation) -> Config:
    return perf_config.parse(_string(function, dispatch.PERF_CONFIG))


def lower(
    function: ir.Operation, *, fast: bool = False, follow_up: bool = False, shallow: bool = False
) -> tuple[ir.Operation, Facts]:
    """A new module with the kernel's `gpu.module`, or its follow-up's, in the target's ops.

    If `shallow`, a main loop has two stages at most, whatever its config says.
    """
    module, graph, schedule, kernel, workspace = _emit(function, fast, follow_up, shallow)
    results = [] if schedule.follow_up else graph.buffer_types
    to_llvm.tidy(module.operation)
    partials = schedule.workspace.partials.bytes if schedule.workspace.partials else 0
    partials = partials if schedule.used_partial_bytes is None else schedule.used_partial_bytes
    written = [*results, *filter(None, [schedule.workspace.partials])]
    inputs = 0 if follow_up else access.bytes_read(graph, schedule.formulas)
    traffic = schedule.traffic or (
        inputs + (0 if schedule.follow_up else partials),
        sum(tensor.bytes for tensor in graph.result_types if results)
        + (0 if follow_up else partials),
    )
    scalars = kernel.thread.scalars
    bits = index_bits(_loads(schedule, follow_up), graph.argument_types, written, scalars.is_small)
    return module.operation, Facts(
        dispatch.symbol(kernel.module),
        kernel.thread.grid,
        schedule.threads,
        kernel.dynamic_lds_bytes,
        bits,
        *traffic,
        workspace,
        schedule.follow_up is not None,
        schedule.cooperative,
        tuple(scalars.arguments),
        tuple(scalars.guard.slacks),
        tuple(tensor.bytes for tensor in (*graph.argument_types, *written)),
    )


def footprints_of(function: ir.Operation, *, fast: bool) -> Iterator[Footprint]:
    """List what each workgroup touches of the arguments that they do not all touch alike."""
    _module, _, _, kernel, _ = _emit(function, fast, follow_up=False, shallow=False)
    evaluator, grid = kernel.evaluator, kernel.thread.grid
    for number, buffer in enumerate((*evaluator.arguments, *evaluator.results)):
        if not symbols_in(grid, buffer.size):
            found = kernel.thread.reach.of(buffer.memref, buffer.size, grid)
            if found is not None and any(x.min() < x.max() for x in found):
                yield Footprint(number, *(tuple(x.tolist()) for x in found))


def _emit(
    function: ir.Operation, fast: bool, follow_up: bool, shallow: bool
) -> tuple[ir.Module, KernelGraph, Schedule, Kernel, Workspace]:
    module = ir.Module.create(function.location)
    with mlir.located(function.location), function.location, ir.InsertionPoint(module.body):
        graph, config = KernelGraph.of(function), config_of(function)
        name, target = dispatch.symbol(function), architecture_of(function)
        if shallow and isinstance(config, TiledConfig):
            config = replace(config, stages=min(config.stages, 2))
        schedule = schedule_for(graph, config, target, fast=fast)
        if follow_up:
            assert schedule.follow_up is not None
            name, schedule = follow_up_name(name), schedule.follow_up
        results = [] if schedule.follow_up else graph.buffer_types
        wide = dispatch.NARROW not in function.attributes
        workspace = replace(
            schedule.workspace,
            flags=at_most(schedule.workspace.flags, graph.lengths),
            has_faults=bool(graph.checks),
            sets_failed=bool(graph.checks) and state.SETS_FAILED in function.attributes,
        )
        buffers = graph.argument_types, results, workspace, schedule.loads
        with new_kernel(
            name, *buffers, target, schedule.threads, config.waves_per_eu, fast, wide, graph.lengths
        ) as kernel:
            if schedule.formulas.stores:
                schedule.emit(kernel)
    return module, graph, schedule, kernel, workspace


def _loads(schedule: Schedule, is_follow_up: bool) -> list[Load]:
    """With two kernels, the first reads the core's operands and the second the epilogue's."""
    formulas, cores = schedule.formulas, Dot | State
    if schedule.follow_up is not None:
        return access.loads_under(x for x in formulas.terms if isinstance(x, cores | Ordered))
    stored = (store.term for store in formulas.stores)
    terms = bottom_up(stored, lambda t: () if is_follow_up and isinstance(t, cores) else t.operands)
    return [term for term in terms if isinstance(term, Load)]


def follow_up_name(kernel: str) -> str:
    return f"{kernel}_fixup"
