"""Finding the entries that no longer parse, apply, compile or fit in the registers."""

from collections.abc import Mapping, Sequence

from rocfuse.dialects import perf_config
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.codegen import pool
from rocfuse.lowering.codegen.jobs import Job
from rocfuse.lowering.families.registry import default_config, schedule_for
from rocfuse.passes.assign_perf_config import flaw_of
from rocfuse.storage.records import Entry, TunedKernel, kernel_digest
from rocfuse.support.choices import FUSIONS
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import architecture
from rocfuse.tuning import source


def stale(entries: Sequence[Entry], kernels: Mapping[str, TunedKernel]) -> dict[Entry, str]:
    """Map each stale entry to the reason."""
    reasons, jobs = {}, {}
    for entry in entries:
        if entry.config in FUSIONS:
            continue  # it is a whole model's, which any release can follow
        try:
            config = perf_config.parse(entry.config)
        except Error as problem:
            reasons[entry] = f"does not parse: {problem.message}"
            continue
        try:
            jobs[entry] = _job(entry, config, kernels.get(entry.key.kernel))
        except Error as problem:
            reasons[entry] = f"does not apply: {problem.message}"
    for entry, compiled in zip(jobs, pool.run_jobs(list(jobs.values()))):
        kernel = kernels[entry.key.kernel]
        if (flaw := flaw_of(compiled, kernel.plain_abi)) is None:
            continue
        default, job = _default(entry, kernel)
        if isinstance(compiled, Error):
            _require_toolchain(job)
            reasons[entry] = f"does not compile: {flaw.detail}"
        elif entry.config != default:
            reasons[entry] = f"does not fit: {flaw.detail}"
    return {entry: reasons[entry] for entry in entries if entry in reasons}


def _job(entry: Entry, config: perf_config.Config, kernel: TunedKernel | None) -> Job:
    key = entry.key
    if key.wave_size != (target := architecture(key.arch)).wave_size:
        raise Error(f"it is for waves of {key.wave_size}, and {key.arch} has {target.wave_size}")
    if kernel is None:
        raise Error("the database does not have its kernel")
    with source.parsed(kernel.source) as function:
        graph = KernelGraph.of(function)
        digest = kernel_digest(graph.signature(), kernel.numerics, kernel.plain_abi, kernel.scope)
        if digest != key.kernel:
            raise Error("its kernel does not have the key that it is stored under")
        schedule_for(graph, config, target, kernel.plain_abi)
        return source.job_for(function, entry.config, key.arch, kernel.numerics)


def _default(entry: Entry, kernel: TunedKernel) -> tuple[str, Job]:
    with source.parsed(kernel.source) as function:
        graph, target = KernelGraph.of(function), architecture(entry.key.arch)
        config = str(default_config(graph, target, kernel.plain_abi))
        return config, source.job_for(function, config, target.name, kernel.numerics)


def _require_toolchain(default: Job) -> None:
    """A machine that cannot compile for the target at all must not condemn its entries."""
    if isinstance(compiled := pool.run_jobs([default])[0], Error):
        raise Error(f"cannot check entries for {default.arch} here: {compiled.message}")
