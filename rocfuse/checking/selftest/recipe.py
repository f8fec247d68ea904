"""What a case of the selftest is before it is compiled: a graph, inputs, and the right answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rocfuse.checking.compare import Expectation
from rocfuse.checking.inputs import random_array
from rocfuse.checking.reference.evaluator import expect
from rocfuse.checking.selftest.graphs import Body, graph, main_graph, tensor
from rocfuse.mlir import ir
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


Named = tuple[str, Callable[[], Recipe]]
"""A recipe is made only once its name has been selected."""


def random_arrays(*types: str) -> list[Array]:
    generator = np.random.default_rng(0)
    return [random_array(tensor(spelling), generator) for spelling in types]


def by_reference(
    body: Body, *types: str, numerics: str = "exact", gemm_config: str | None = None
) -> Recipe:
    """Random inputs, and the ranges that the reference allows for them."""
    module, inputs = graph(body, *types), random_arrays(*types)
    expected = expect(main_graph(module), inputs, numerics=numerics)
    return Recipe(module, inputs, expected, numerics=numerics, gemm_config=gemm_config)
