"""Compiling the selftest's cases."""

from collections.abc import Callable

from rocfuse.checking.selftest.bundle import Trial
from rocfuse.checking.selftest.recipe import Recipe
from rocfuse.dialects import dispatch
from rocfuse.driver.compiler import compile
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.mlir import ir
from rocfuse.passes.fuse import Fuse
from rocfuse.support.errors import Error


def compile_case(make: Callable[[], Recipe], arch: str) -> Trial | str:
    """The Trial, or the reason why there is none."""
    try:
        return _trial(make(), arch)
    except Error as problem:
        return f"does not compile: {problem.message}"
    except Exception as problem:  # a fault in the compiler is a result too
        return f"does not compile: {problem!r}"


def _trial(recipe: Recipe, arch: str) -> Trial:
    if recipe.gemm_config is not None:
        _configure(recipe.module, recipe.gemm_config, arch)
    text = str(recipe.module)
    program = compile(text, arch, numerics=recipe.numerics, cache=False)
    unfused = compile(text, arch, fusion="none", cache=False) if recipe.expected is None else None
    return Trial(program, recipe.inputs, recipe.expected or (), recipe.labels, unfused)


def _configure(module: ir.Module, gemm_config: str, arch: str) -> None:
    """A config belongs to a kernel, so the graph has to be fused first."""
    Fuse(arch).run(module)
    with module.context, ir.Location.unknown():
        for kernel in dispatch.kernels_in(module.operation):
            if KernelGraph.of(kernel).kind == "contraction":
                kernel.attributes[dispatch.PERF_CONFIG] = ir.StringAttr.get(gemm_config)
