"""A case of the selftest is a graph, inputs and the right answers. It compiles to a Trial."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rocfuse.checking.compare import Expectation
from rocfuse.checking.inputs import random_array
from rocfuse.checking.reference.evaluator import expect
from rocfuse.checking.selftest.bundle import Trial
from rocfuse.checking.selftest.graphs import Body, graph, main_graph, tensor
from rocfuse.dialects import dispatch
from rocfuse.driver.compiler import compile
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.mlir import ir
from rocfuse.passes.fuse import Fuse
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Array


@dataclass(frozen=True)
class Recipe:
    module: ir.Module
    inputs: Sequence[Array]
    expected: Sequence[Expectation] | None
    """None asks for the bits that the unfused graph gives on the same device."""
    labels: Sequence[str] = ()
    """What to call each output in a failure, where the case's name does not say enough."""
    numerics: str = "exact"
    gemm_config: str | None = None
    """A config for the graph's contractions, in place of the compiler's choice."""
    fusion: str = "graph"


Named = tuple[str, Callable[[], Recipe]]
"""A recipe is made only once its name has been selected."""


def random_arrays(*types: str) -> list[Array]:
    generator = np.random.default_rng(0)
    return [random_array(tensor(spelling), generator) for spelling in types]


def checked(module: ir.Module, inputs: Sequence[Array], **options: Any) -> Recipe:
    """Expect what the reference allows for these inputs. `options` are fields of Recipe."""
    recipe = Recipe(module, inputs, None, **options)
    return replace(recipe, expected=expect(main_graph(module), inputs, numerics=recipe.numerics))


def by_reference(body: Body, *types: str, **options: Any) -> Recipe:
    """Check a graph against the reference on random inputs."""
    return checked(graph(body, *types), random_arrays(*types), **options)


def compile_case(make: Callable[[], Recipe], arch: str) -> Trial | str:
    """Return the Trial, or the reason why there is none."""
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
    program = compile(text, arch, recipe.fusion, recipe.numerics, cache=False)
    unfused = compile(text, arch, fusion="none", cache=False) if recipe.expected is None else None
    return Trial(program, recipe.inputs, recipe.expected or (), recipe.labels, unfused)


def _configure(module: ir.Module, gemm_config: str, arch: str) -> None:
    """A config belongs to a kernel, so the graph has to be fused first."""
    Fuse(arch).run(module)
    with module.context, ir.Location.unknown():
        for kernel in dispatch.kernels_in(module.operation):
            if KernelGraph.of(kernel).kind == "contraction":
                kernel.attributes[dispatch.PERF_CONFIG] = ir.StringAttr.get(gemm_config)
