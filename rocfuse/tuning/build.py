"""The build step: from a Program's kernels to compiled candidates. It needs no GPU."""

from collections import deque
from collections.abc import Container, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from itertools import islice

from rocfuse.dialects.symbols import symbols_of
from rocfuse.driver.kernel_facts import declaration_of
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.codegen import pool
from rocfuse.lowering.codegen.jobs import Compiled, Job
from rocfuse.lowering.families.registry import default_config
from rocfuse.passes.assign_perf_config import flaw_of
from rocfuse.passes.host.steps import launch_form
from rocfuse.runtime.format.manifest import Buffer, Kernel, Manifest, Role
from rocfuse.runtime.format.template import (
    Dispatch,
    LaunchVariant,
    Stage,
    Template,
    TypeForm,
    formula,
)
from rocfuse.runtime.shapes.formulas import ShapeExpressions
from rocfuse.runtime.shapes.planner import spelled
from rocfuse.runtime.shapes.resolving import Resolver
from rocfuse.support.errors import Error
from rocfuse.support.version import generator_version
from rocfuse.targets.architectures import architecture
from rocfuse.targets.products import Gpu
from rocfuse.tuning import source
from rocfuse.tuning.candidates import Candidate, Search, Subject, quota
from rocfuse.tuning.search_order import modelled_gains, ordered
from rocfuse.tuning.subjects import shapes_of
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.values import substitute


@dataclass(frozen=True)
class Builder:
    card: Gpu
    space: str
    executor: Executor
    is_modelled: bool = False
    """Builds for the simulator, and only what the model prefers to the default."""

    def start(self, subject: Subject, winners: Iterable[str], known: Container[str] = ()) -> Search:
        """Hands the executor each config of the kernel's space that is not `known`.

        The `winners` of earlier searches come right after the default, in the space or not.
        """
        kernel, arch, search = subject.kernel, self.card.arch, Search(subject, deque())
        timed = subject.timed.values
        with source.parsed(kernel.source) as function:
            graph = KernelGraph.of(function)
            default = default_config(graph, architecture(arch), kernel.plain_abi)
            extremes = shapes_of(function, graph, kernel.scope).extremes(timed) if timed else []
            configs = ordered(graph, default, self.card, kernel.plain_abi, timed, extremes)
            chosen = list(islice(configs, quota(self.space, subject)))
            earlier = [] if self.is_modelled else [x for x in winners if x != str(default)]
            if len(chosen) < 2 and not earlier:
                return search
            chosen = chosen or list(islice(configs, 1))
            chosen = modelled_gains(chosen) if self.is_modelled else chosen
            times = {str(config): seconds for config, seconds in chosen}
            interface = _Interface(
                tuple(replace(x, typical=timed[x.name]) for x in symbols_of(function)),
                _named("input", graph.argument_types),
                _named("output", graph.result_types),
            )
            for config in dict.fromkeys([str(default), *earlier, *times]):
                if config not in known or (self.is_modelled and config == str(default)):
                    job = source.job_for(function, config, arch, kernel.numerics)
                    seconds = times.get(config, times[str(default)])
                    order = _Order(subject, interface, config, seconds, job, generator_version())
                    search.pending.append(self.executor.submit(_build, order, self.is_modelled))
        return search


@dataclass(frozen=True)
class _Interface:
    symbols: tuple[Symbol, ...]
    """Their typical values are the ones to time at."""
    inputs: dict[str, TypeForm]
    outputs: dict[str, TypeForm]


@dataclass(frozen=True)
class _Order:
    subject: Subject
    interface: _Interface
    config: str
    modelled_seconds: float
    job: Job
    generator: str


def _named(role: Role, types: Sequence[TensorType]) -> dict[str, TypeForm]:
    return {f"{role}{number}": TypeForm.of(tensor) for number, tensor in enumerate(types)}


def _build(order: _Order, for_simulator: bool) -> Candidate:
    """An executor runs this, perhaps on another machine."""
    if order.generator != generator_version():
        raise Error("a worker of the executor has another version of rocfuse")
    subject, config, seconds = order.subject, order.config, order.modelled_seconds
    [compiled] = pool.run_jobs([order.job])
    if isinstance(compiled, Error):
        return Candidate(config, seconds, "refused", compiled.message, ())
    parts = [part for part in (compiled, compiled.follow_up) if part is not None]
    if not for_simulator:
        parts = [replace(part, target_ir="") for part in parts]
    guard = [slack for part in parts if part.facts for slack in part.facts.guard]
    for values in (sample.values for sample in subject.samples):
        if any(substitute(slack, values) < 0 for slack in guard):
            detail = f"it cannot count in 32 bits at {spelled(values)}"
            return Candidate(config, seconds, "refused", detail, ())
    if config != subject.default and (flaw := flaw_of(compiled, subject.kernel.plain_abi)):
        return Candidate(config, seconds, flaw.status, flaw.detail, ())
    return Candidate(config, seconds, "passed", "", (_manifest(order, parts, guard),))


def _manifest(order: _Order, parts: Sequence[Compiled], guard: Sequence[int]) -> Manifest:
    """Describe a Program with just this kernel, and its follow-up if it has one."""
    inputs, outputs = order.interface.inputs, order.interface.outputs
    types, kernels, launches = inputs | outputs, {}, []
    for part in parts:
        facts, resources = part.facts, part.resources
        assert facts is not None and resources is not None
        partials = _named(
            "workspace", [facts.workspace.partials] if facts.workspace.partials else []
        )
        types |= partials
        kernels[facts.name] = Kernel(
            facts.name,
            order.subject.kind,
            (),
            order.config,
            facts.index_bits,
            resources,
            part.binary,
            "",
            part.target_ir,
            part.cubin,
            declaration_of(facts),
        )
        launches.append(launch_form(facts, inputs, outputs, partials))
    dispatch = Dispatch(
        tuple(outputs), (LaunchVariant(tuple(map(formula, guard)), tuple(launches)),)
    )
    above = dict.fromkeys(launches[0].partials, ())
    template = Template(order.interface.symbols, types, "flags", (dispatch,), above, (Stage(1),))
    known = ShapeExpressions(template).at(template.typical)
    sides: dict[Role, dict[str, TypeForm]] = {"input": inputs, "output": outputs}
    buffers = {
        name: Buffer(name, role, known.type(form))
        for role, side in sides.items()
        for name, form in side.items()
    }
    plan = Resolver(Manifest(order.job.arch, buffers, 0, kernels, (), {}, ()), template).at(
        template.typical
    )
    return replace(plan.manifest, template=template if template.symbols else None)
