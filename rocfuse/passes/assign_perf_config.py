"""`--assign-perf-config`."""

import warnings
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

from rocfuse import mlir
from rocfuse.dialects import dispatch, perf_config
from rocfuse.dialects.perf_config import Config, GemmConfig, RecurrenceConfig, TiledConfig
from rocfuse.errors import Error
from rocfuse.lowering import defaults
from rocfuse.lowering.kernel_graph import KernelGraph
from rocfuse.lowering.lower import architecture_of, config_of, schedule_for
from rocfuse.lowering.schedules.common import Schedule
from rocfuse.mlir import ir
from rocfuse.passes import kernels
from rocfuse.passes.base import DEFAULT_ARCH, Pass
from rocfuse.passes.hip_fuse_rocmlir import HipFuseRocmlir
from rocfuse.passes.scopes import scopes_of
from rocfuse.passes.variants import add_variants
from rocfuse.storage.lookups import Answers, Lookups
from rocfuse.storage.records import kernel_digest
from rocfuse.targets.architectures import Architecture


@dataclass(frozen=True)
class Assignment:
    notes: dict[str, dict[str, Any]]
    """By kernel, for its part of a report: `config_origin`, `plain_abi` and `tuning_key`, and
    with symbols `tuning_scope`."""
    answers: Answers


@dataclass(frozen=True)
class AssignPerfConfig(Pass):
    """Give every kernel a perf_config, and check those that it finds.

    A kernel that has been tuned gets its entry in the tuning database. Otherwise, one behind
    `rocfuse.dispatch` gets a config that suits its shape and target, and other elementwise kernels
    get hip-ep's fixed one. A module that nothing has fused yet is fused as hip-ep would.
    """

    name: ClassVar[str] = "assign-perf-config"

    arch: str | None = None
    """Replaces each kernel's `rock.arch`."""
    numerics: str = "exact"
    """What the kernels will be compiled with, which tuning entries depend on."""

    def rewrite(self, module: ir.Operation) -> None:
        self._assign(module)

    def run_and_explain(self, module: ir.Module | ir.Operation) -> Assignment:
        operation = module.operation
        with operation.context, operation.location:
            return self._assign(operation)

    def _assign(self, module: ir.Operation) -> Assignment:
        kernels.is_fast(self.numerics)
        if not dispatch.kernels_in(module) and not kernels.dispatches_by_kernel(module):
            HipFuseRocmlir(DEFAULT_ARCH if self.arch is None else self.arch).rewrite(module)
        kernels.retarget(module, self.arch, DEFAULT_ARCH)
        for kernel in dispatch.kernels_in(module):
            _adopt_config_of_anchor(kernel)
        add_variants(module)
        dispatches, lookups, notes = kernels.dispatches_by_kernel(module), Lookups(), {}
        chosen: dict[tuple[str, str], tuple[str, str]] = {}
        functions = {dispatch.symbol(kernel): kernel for kernel in dispatch.kernels_in(module)}
        graphs = {name: _graph_of(kernel) for name, kernel in functions.items()}
        signatures = {name: graph.signature() for name, graph in graphs.items()}
        scopes = scopes_of(functions, signatures, chain(*dispatches.values()))
        for name, kernel in functions.items():
            with mlir.located(kernel.location):
                graph, target = graphs[name], architecture_of(kernel)
                ops, scope = dispatches[name], str(scopes.get(name, ""))
                plain_abi = not ops or any(op.name != dispatch.DISPATCH for op in ops)
                digest = kernel_digest(signatures[name], self.numerics, plain_abi, scope)
                if dispatch.PERF_CONFIG in kernel.attributes:
                    require_suitable(config_of(kernel), graph, target, plain_abi)
                    origin = "given"
                else:
                    if (key := (digest, target.name)) not in chosen:
                        chosen[key] = _choose(graph, target, plain_abi, digest, lookups)
                    config, origin = chosen[key]
                    kernel.attributes[dispatch.PERF_CONFIG] = ir.StringAttr.get(config)
            notes[name] = {"config_origin": origin, "plain_abi": plain_abi, "tuning_key": digest}
            notes[name] |= {"tuning_scope": scope} if scope else {}
        return Assignment(notes, lookups.answers)


def _graph_of(kernel: ir.Operation) -> KernelGraph:
    with mlir.located(kernel.location):
        return KernelGraph.of(kernel)


def default_config(graph: KernelGraph, target: Architecture, plain_abi: bool) -> Config:
    config = (defaults.hip_ep_config if plain_abi else defaults.tuned_config)(graph, target)
    _require_abi(config, plain_abi)
    return config


def require_suitable(
    config: Config, graph: KernelGraph, target: Architecture, plain_abi: bool
) -> Schedule:
    _require_abi(config, plain_abi)
    return schedule_for(graph, config, target)


def _require_abi(config: Config, plain_abi: bool) -> None:
    if plain_abi and (key := splitting_key(config)):
        raise Error(f"{key} needs a workspace, which '{dispatch.HIP_EP_DISPATCH}' does not have")


def splitting_key(config: Config) -> str | None:
    """The key, if any, by which the config asks for a workspace."""
    if isinstance(config, RecurrenceConfig):
        return config.prefix
    if isinstance(config, GemmConfig) and config.stream_k:
        return "streamK=1"
    if isinstance(config, TiledConfig) and config.split_k > 1:
        return f"splitKFactor={config.split_k}"
    return None


def _choose(
    graph: KernelGraph, target: Architecture, plain_abi: bool, digest: str, lookups: Lookups
) -> tuple[str, str]:
    """A config, and where it came from."""
    if (entry := lookups.find(target.name, digest)) is not None:
        try:
            require_suitable(perf_config.parse(entry.config), graph, target, plain_abi)
            return entry.config, entry.origin
        except Error as problem:
            advice = "`rocfuse db clean` removes it"
            message = f"ignoring the tuning entry of kernel {digest}: {problem.message}; {advice}"
            warnings.warn(message, stacklevel=1)
    return str(default_config(graph, target, plain_abi)), "default"


def _adopt_config_of_anchor(kernel: ir.Operation) -> None:
    """A config written on an op, as rocMLIR has it, is the config of the op's kernel."""
    for op in mlir.own_ops(kernel):
        if dispatch.PERF_CONFIG in op.attributes and dispatch.PERF_CONFIG not in kernel.attributes:
            kernel.attributes[dispatch.PERF_CONFIG] = op.attributes[dispatch.PERF_CONFIG]
