"""Random graphs give the same bits however they are fused, and match the reference."""

import pytest
from support.graphs import main_graph
from support.random_graphs import faults_of, random_graph

from rocfuse import mlir
from rocfuse.checking.reference.evaluator import expect
from rocfuse.dialects.definition import Kind
from rocfuse.dialects.table import TABLE

SEEDS = range(24)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.large] * (n >= 10)) for n in SEEDS]
)
def test_fusion_changes_no_bit(seed):
    assert list(faults_of(seed)) == []


def test_the_graphs_are_varied_and_their_results_are_pinned_down():
    names, elements, unconstrained = set(), 0, 0
    for seed in SEEDS:
        module, inputs = random_graph(seed)
        names |= {op.name for op in mlir.ops_in(mlir.body_of(main_graph(module)))}
        for result in expect(main_graph(module), inputs):
            elements += result.value.size
            unconstrained += result.unconstrained().sum()
    kinds = {TABLE[name].kind for name in names if name in TABLE}
    assert kinds == set(Kind) - {Kind.RECURRENCE, Kind.SOURCE}
    assert {"hip.conv", "hip.matmul", "hip.gather", "hip.pad", "tensor.concat"} <= names
    assert unconstrained < 0.05 * elements
