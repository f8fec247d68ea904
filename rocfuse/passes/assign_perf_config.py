"""`--assign-perf-config`."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from rocfuse import mlir
from rocfuse.dialects import dispatch, perf_config
from rocfuse.dialects.perf_config import Config
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.codegen import kernel_cache
from rocfuse.lowering.codegen.jobs import Compiled, Job
from rocfuse.lowering.families.registry import default_config, schedule_for
from rocfuse.lowering.lower import architecture_of, config_of
from rocfuse.mlir import ir
from rocfuse.passes.hip_fuse_rocmlir import HipFuseRocmlir
from rocfuse.passes.infra import kernels
from rocfuse.passes.infra.base import DEFAULT_ARCH, Pass
from rocfuse.passes.infra.leftovers import Leftovers
from rocfuse.passes.infra.predecessors import Predecessors
from rocfuse.passes.infra.variants import add_variants, scopes_of
from rocfuse.passes.legalize_kernels import LegalizeKernels
from rocfuse.storage.cache import Cache
from rocfuse.storage.lookups import Lookups
from rocfuse.storage.records import Entry, Status, kernel_digest
from rocfuse.storage.scopes import Scope
from rocfuse.support.errors import Error
from rocfuse.support.version import generator_version
from rocfuse.targets.architectures import Architecture


@dataclass(frozen=True)
class Assignment:
    notes: dict[str, dict[str, Any]]
    """By kernel, for its part of a report: `config_origin`, `plain_abi` and `tuning_key`; with
    symbols `tuning_scope`; and `tuned_as` if its entry is another kernel's."""
    lookups: Lookups
    left: Leftovers

    @property
    def given(self) -> set[str]:
        """The kernels whose config the user wrote."""
        return {name for name, note in self.notes.items() if note["config_origin"] == "given"}

    @property
    def defaulted(self) -> set[str]:
        """The kernels whose config is neither written nor tuned."""
        return {name for name, note in self.notes.items() if note["config_origin"] == "default"}


class Flaw(NamedTuple):
    status: Status
    detail: str


@dataclass(frozen=True, eq=False)
class _Kernel:
    function: ir.Operation
    graph: KernelGraph
    target: Architecture
    plain_abi: bool
    scope: Scope | None
    digest: str

    @property
    def key(self) -> tuple[str, str]:
        """Kernels with equal keys get the same config."""
        return self.digest, self.target.name

    @functools.cached_property
    def default(self) -> str:
        with mlir.located(self.function.location):
            return str(default_config(self.graph, self.target, self.plain_abi))

    def require_suitable(self, config: Config) -> None:
        schedule_for(self.graph, config, self.target, self.plain_abi)

    def job(self, config: str, fast: bool) -> Job:
        """The very job that compiles it later, so that the cache generates the code once."""
        self.function.attributes[dispatch.PERF_CONFIG] = ir.StringAttr.get(config)
        source = kernels.source_of(self.function)
        del self.function.attributes[dispatch.PERF_CONFIG]
        return Job(source, self.target.name, fast)


@dataclass(frozen=True)
class AssignPerfConfig(Pass):
    """Give every kernel a perf_config, and check those that it finds.

    A kernel that has been tuned gets its entry in the tuning database. Otherwise, one behind
    `rocfuse.dispatch` gets a config that suits its shape and target, and other elementwise kernels
    get hip-ep's fixed one. A module that nothing has fused yet is fused as hip-ep would.
    """

    name = "assign-perf-config"

    arch: str | None = None
    """Replaces each kernel's `rock.arch`."""
    numerics: str = "exact"
    """What the kernels will be compiled with, which tuning entries depend on."""

    def rewrite(self, module: ir.Operation) -> Leftovers:
        return self._assign(module, None).left

    def run_and_explain(
        self, module: ir.Module | ir.Operation, cache: Cache | None = None
    ) -> Assignment:
        """`cache` keeps the code that is generated to check the entries of other releases."""
        operation = module.operation
        with operation.context, operation.location:
            return self._assign(operation, cache)

    def _assign(self, module: ir.Operation, cache: Cache | None) -> Assignment:
        kernels.is_fast(self.numerics)
        left: list[Error] = []
        if not dispatch.kernels_in(module) and not kernels.dispatches_by_kernel(module):
            left += HipFuseRocmlir(DEFAULT_ARCH if self.arch is None else self.arch).rewrite(module)
        kernels.retarget(module, self.arch, DEFAULT_ARCH)
        left += LegalizeKernels().rewrite(module)
        add_variants(module)
        subjects, lookups = self._describe(module), Lookups()
        unconfigured: dict[tuple[str, str], _Kernel] = {}
        for kernel in subjects.values():
            if dispatch.PERF_CONFIG in kernel.function.attributes:
                with mlir.located(kernel.function.location):
                    kernel.require_suitable(config_of(kernel.function))
            else:
                unconfigured.setdefault(kernel.key, kernel)
        chosen = self._choose(list(unconfigured.values()), lookups, cache)
        notes: dict[str, dict[str, Any]] = {}
        for name, kernel in subjects.items():
            origin: dict[str, Any] = {"config_origin": "given"}
            if dispatch.PERF_CONFIG not in kernel.function.attributes:
                config, origin = chosen[kernel.key]
                kernel.function.attributes[dispatch.PERF_CONFIG] = ir.StringAttr.get(config)
            notes[name] = origin | {"plain_abi": kernel.plain_abi}
            notes[name] |= {"tuning_key": kernel.digest}
            notes[name] |= {"tuning_scope": str(kernel.scope)} if kernel.scope else {}
        return Assignment(notes, lookups, left)

    def _describe(self, module: ir.Operation) -> dict[str, _Kernel]:
        dispatches, described = kernels.dispatches_by_kernel(module), {}
        functions = {dispatch.symbol(kernel): kernel for kernel in dispatch.kernels_in(module)}
        graphs = {name: _graph_of(kernel) for name, kernel in functions.items()}
        signatures = {name: graph.signature() for name, graph in graphs.items()}
        scopes = scopes_of(functions, signatures, chain(*dispatches.values()))
        for name, function in functions.items():
            with mlir.located(function.location):
                target = architecture_of(function)
            ops, scope = dispatches[name], scopes.get(name)
            plain_abi = not ops or any(op.name != dispatch.DISPATCH for op in ops)
            digest = kernel_digest(signatures[name], self.numerics, plain_abi, str(scope or ""))
            described[name] = _Kernel(function, graphs[name], target, plain_abi, scope, digest)
        return described

    def _choose(
        self, wanted: Sequence[_Kernel], lookups: Lookups, cache: Cache | None
    ) -> dict[tuple[str, str], tuple[str, dict[str, Any]]]:
        """For each kernel, a config and where it came from."""
        entries = self._entries(wanted, lookups)
        faults: dict[tuple[_Kernel, Entry], str] = {}
        jobs: dict[tuple[_Kernel, Entry], Job] = {}
        for kernel in wanted:
            for entry in entries[kernel]:
                try:
                    kernel.require_suitable(perf_config.parse(entry.config))
                except Error as problem:
                    faults[kernel, entry] = problem.message
                    continue
                # Only its code can tell whether a winner that `tune` has not built still fits.
                is_own = entry.key.kernel == kernel.digest
                was_built = is_own and entry.key.generator == generator_version()
                if was_built or entry.config == kernel.default:
                    break
                jobs[kernel, entry] = kernel.job(entry.config, kernels.is_fast(self.numerics))
        for (kernel, entry), code in zip(jobs, kernel_cache.run_jobs(list(jobs.values()), cache)):
            if (flaw := flaw_of(code, kernel.plain_abi)) is not None:
                faults[kernel, entry] = flaw.detail
        chosen: dict[tuple[str, str], tuple[str, dict[str, Any]]] = {}
        for kernel in wanted:
            if best := next((x for x in entries[kernel] if (kernel, x) not in faults), None):
                heir = {"tuned_as": best.key.kernel} if best.key.kernel != kernel.digest else {}
                chosen[kernel.key] = best.config, {"config_origin": best.origin, **heir}
                continue
            chosen[kernel.key] = kernel.default, {"config_origin": "default"}
            if entries[kernel]:
                warnings.warn(
                    f"ignoring the tuning entry of kernel {kernel.digest}: "
                    f"{faults[kernel, entries[kernel][0]]}; `rocfuse tune` replaces it",
                    stacklevel=1,
                )
        return chosen

    def _entries(self, wanted: Sequence[_Kernel], lookups: Lookups) -> dict[_Kernel, list[Entry]]:
        digests = {kernel.digest for kernel in wanted}

        older = functools.cache(lookups.older_kernels)

        @functools.cache
        def predecessors(arch: str, plain_abi: bool) -> Predecessors:
            how = self.numerics, plain_abi
            return Predecessors(x for x in older(arch).values() if (x.numerics, x.plain_abi) == how)

        found = {}
        for kernel in wanted:
            arch, function, scope = kernel.target.name, kernel.function, kernel.scope
            earlier = predecessors(arch, kernel.plain_abi)
            others = earlier.variants(function, scope, digests) if scope else []
            if not others and kernel.digest not in older(arch):
                others = earlier.relative(function, scope)
            found[kernel] = lookups.find(arch, kernel.digest, *others)
        return found


def _graph_of(kernel: ir.Operation) -> KernelGraph:
    with mlir.located(kernel.location):
        return KernelGraph.of(kernel)


def flaw_of(compiled: Compiled | Error, plain_abi: bool) -> Flaw | None:
    """Why a config with this code may not replace a default."""
    if isinstance(compiled, Error):
        return Flaw("refused", compiled.message)
    if spilled := compiled.spilled_bytes:
        return Flaw("spills", f"it spills to {spilled} bytes of scratch")
    if plain_abi and compiled.facts is not None and compiled.facts.dynamic_lds_bytes:
        return Flaw("refused", "it needs dynamic LDS")
    return None
