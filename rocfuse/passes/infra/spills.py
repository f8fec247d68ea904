"""Giving a leaner config to a kernel whose default spills.

A default is chosen from the core alone, by an estimate of its registers. Only the code shows what
a gather, a prologue or a dynamic size adds to them.
"""

from collections.abc import Callable, Container, Sequence

from rocfuse.dialects import dispatch
from rocfuse.dialects.perf_config import Config
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.backends import backend_for
from rocfuse.lowering.codegen.jobs import Compiled
from rocfuse.lowering.families.registry import owner_of
from rocfuse.lowering.lower import architecture_of, config_of
from rocfuse.mlir import ir

_MOST_ROUNDS = 3


def without_spills(
    generate: Callable[[Sequence[ir.Operation]], list[Compiled]],
    defaulted: Container[str],
    kernels: Sequence[ir.Operation],
) -> list[Compiled]:
    """Generate their code. Those in `defaulted` are left with the config that spilled least."""
    compiled = generate(kernels)
    tried = {n: config_of(x) for n, x in enumerate(kernels) if dispatch.symbol(x) in defaulted}
    for _ in range(_MOST_ROUNDS):
        spilling = (n for n in tried if _spills(kernels[n], compiled[n]))
        tried = {n: config for n in spilling if (config := _leaner(kernels[n], tried[n]))}
        if not tried:
            break
        before = {n: config_of(kernels[n]) for n in tried}
        for n, config in tried.items():
            _configure(kernels[n], config)
        for n, code in zip(tried, generate([kernels[n] for n in tried])):
            if code.spilled_bytes < compiled[n].spilled_bytes:
                compiled[n] = code
            else:
                _configure(kernels[n], before[n])
    return compiled


def _spills(kernel: ir.Operation, code: Compiled) -> bool:
    return code.spilled_bytes > backend_for(architecture_of(kernel)).harmless_scratch_bytes


def _leaner(kernel: ir.Operation, config: Config) -> Config | None:
    return owner_of(config).leaner(KernelGraph.of(kernel), config, architecture_of(kernel))


def _configure(kernel: ir.Operation, config: Config) -> None:
    kernel.attributes[dispatch.PERF_CONFIG] = ir.StringAttr.get(str(config))
