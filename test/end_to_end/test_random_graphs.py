"""Random graphs give the same bits however they are fused, and match the reference.

Random models with symbols match onnxruntime.
"""

import pytest
from support import onnxruntime_property
from support.graphs import main_graph
from support.random_graphs import FIRST_ORDERED_SEED, faults_of, random_graph
from support.symbolic_models import ModelGrower

from rocfuse import mlir
from rocfuse.checking.reference.evaluator import expect
from rocfuse.dialects.definition import Kind
from rocfuse.dialects.table import TABLE

pytestmark = pytest.mark.sweep

SEEDS = [*range(24), *range(FIRST_ORDERED_SEED, FIRST_ORDERED_SEED + 6)]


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


ONCE_FAILED = {
    193: "products that share an operand, with an open weight",
    245: "two concats of the parts of a product whose K may be 0",
    490: "products that share an operand, with an open weight",
    1023: "indices taken modulo an extent that is given no range",
}


@pytest.mark.parametrize(
    "seed",
    [*(pytest.param(n, marks=[pytest.mark.large] * (n > 16)) for n in range(1, 101)), *ONCE_FAILED],
)
def test_a_model_with_symbols_matches_onnxruntime_at_every_size(seed):
    assert list(onnxruntime_property.faults_of(seed)) == []


def test_the_models_are_varied():
    names = {node.op_type for seed in range(300) for node in ModelGrower(seed).grow().graph.node}
    assert {"Slice", "Concat", "Pad", "Reshape", "Transpose", "Gather", "Expand"} <= names
    assert {"ReduceMean", "Softmax", "LayerNormalization", "MatMul", "Conv", "MaxPool"} <= names
