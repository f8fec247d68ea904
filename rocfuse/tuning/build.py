"""The build step: from a Program's kernels to compiled candidates. It needs no GPU."""

from collections import Counter, deque
from collections.abc import Container, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from itertools import islice

from rocfuse.datatypes import DType, TensorType
from rocfuse.errors import Error
from rocfuse.lowering import pool
from rocfuse.lowering.jobs import Compiled, Job
from rocfuse.lowering.kernel_graph import KernelGraph
from rocfuse.passes.assign_perf_config import default_config
from rocfuse.runtime.manifest import Buffer, Kernel, Launch, Manifest, Role
from rocfuse.storage.records import TunedKernel, kernel_digest
from rocfuse.targets.architectures import architecture
from rocfuse.targets.products import Product
from rocfuse.tuning import source
from rocfuse.tuning.candidates import Candidate, Search, Subject, quota
from rocfuse.tuning.spaces.selection import modelled_gains, ordered
from rocfuse.version import generator_version


def subjects_of(manifest: Manifest) -> list[Subject]:
    """Each distinct kernel, but for those whose config the user wrote."""
    if manifest.template is not None:
        names = ", ".join(repr(symbol.name) for symbol in manifest.template.symbols)
        raise Error(
            f"cannot tune a program with symbols ({names}), whose kernels each serve many shapes; "
            "pin its inputs' shapes to tune a program for those"
        )
    notes = manifest.explanation.get("kernels", {})
    numerics = manifest.explanation.get("options", {}).get("numerics", "exact")
    subjects = {}
    for name, launches in Counter(launch.kernel for launch in manifest.launches).items():
        kernel, note = manifest.kernels[name], notes.get(name, {})
        if note.get("config_origin") == "given":
            continue
        with source.parsed(kernel.source) as function:
            if function.attributes["sym_name"].value != name:
                continue  # it finishes another kernel's work
            graph, plain_abi = KernelGraph.of(function), bool(note.get("plain_abi"))
            digest = kernel_digest(graph.signature(), numerics, plain_abi)
            subjects[digest] = Subject(
                name,
                kernel.kind,
                launches,
                TunedKernel(digest, numerics, plain_abi, source.summary_of(graph), kernel.source),
                str(default_config(graph, architecture(manifest.arch), plain_abi)),
                source.listing_of(graph),
                _input_scale(graph),
            )
    return list(subjects.values())


def _input_scale(graph: KernelGraph) -> float:
    is_plain_product = graph.product is not None and graph.product.scores is None
    return float(max(graph.product.k, 1) ** -0.25) if graph.product and is_plain_product else 1.0


@dataclass(frozen=True)
class Builder:
    card: Product
    space: str
    executor: Executor
    is_modelled: bool = False
    """Builds for the simulator, and only what the model prefers to the default."""

    def start(self, subject: Subject, known: Container[str] = ()) -> Search:
        """Hands the executor each config of the kernel's space that is not `known`."""
        kernel, arch, search = subject.kernel, self.card.arch, Search(subject, deque())
        with source.parsed(kernel.source) as function:
            graph = KernelGraph.of(function)
            default = default_config(graph, architecture(arch), kernel.plain_abi)
            configs = ordered(graph, default, self.card, kernel.plain_abi)
            chosen = list(islice(configs, quota(self.space, subject.kind)))
            if len(chosen) < 2:
                return search
            for config, seconds in modelled_gains(chosen) if self.is_modelled else chosen:
                if str(config) not in known or (self.is_modelled and config == default):
                    job = source.job_for(function, str(config), arch, kernel.numerics)
                    order = _Order(subject, str(config), seconds, job, generator_version())
                    search.pending.append(self.executor.submit(_build, order, self.is_modelled))
        return search


@dataclass(frozen=True)
class _Order:
    subject: Subject
    config: str
    modelled_seconds: float
    job: Job
    generator: str


def _build(order: _Order, for_simulator: bool) -> Candidate:
    """What an executor runs, perhaps on another machine."""
    if order.generator != generator_version():
        raise Error("a worker of the executor has another version of rocfuse")
    subject, config, seconds = order.subject, order.config, order.modelled_seconds
    [compiled] = pool.run_jobs([order.job])
    if isinstance(compiled, Error):
        return Candidate(config, seconds, "refused", compiled.message, ())
    parts = [part for part in (compiled, compiled.follow_up) if part is not None]
    if not for_simulator:
        parts = [replace(part, target_ir="") for part in parts]
    manifest = _manifest(subject, config, parts, order.job.arch)
    spilled = max(kernel.resources.scratch_bytes for kernel in manifest.kernels.values())
    if config != subject.default:
        if spilled:
            return Candidate(config, seconds, "spills", f"{spilled} bytes of scratch", ())
        if subject.kernel.plain_abi and manifest.launches[0].dynamic_lds_bytes:
            return Candidate(config, seconds, "refused", "it needs dynamic LDS", ())
    return Candidate(config, seconds, "passed", "", (manifest,))


def _manifest(subject: Subject, config: str, parts: Sequence[Compiled], arch: str) -> Manifest:
    """Of a Program with just this kernel, and the one that follows it up if there is one."""
    buffers: dict[str, Buffer] = {}

    def named(role: Role, types: Sequence[TensorType]) -> tuple[str, ...]:
        new = {f"{role}{n}": Buffer(f"{role}{n}", role, type) for n, type in enumerate(types)}
        buffers.update(new)
        return tuple(new)

    inputs = named("input", subject.listing.arguments)
    outputs = named("output", subject.listing.result_types())
    kernels, launches = {}, []
    for part in parts:
        facts, resources = part.facts, part.resources
        assert facts is not None and resources is not None
        partials, flags = facts.scratch.partials, facts.scratch.flags
        scratch = named("workspace", [partials] if partials else [])
        scratch += named("flags", [TensorType((flags,), DType.I32)] if flags else [])
        written = () if facts.has_follow_up else outputs
        kernels[facts.name] = Kernel(
            facts.name,
            subject.kind,
            (),
            config,
            facts.index_bits,
            resources,
            part.binary,
            "",
            part.target_ir,
            part.cubin,
        )
        launches.append(
            Launch(
                facts.name,
                (facts.grid, 1, 1),
                (facts.block, 1, 1),
                (*inputs, *written, *scratch),
                written,
                facts.bytes_read,
                facts.bytes_written,
                facts.dynamic_lds_bytes,
                scratch=scratch,
            )
        )
    workspace = sum(x.type.bytes for x in buffers.values() if x.role == "workspace")
    return Manifest(arch, buffers, workspace, kernels, tuple(launches), {}, ())
