"""What is computed from compile-time values alone is evaluated at import, as a kernel would."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from support.graphs import main_graph
from support.onnx_models import constant, imported, model_of, node, on_reference, op_names

from rocfuse.checking.compare import compare
from rocfuse.checking.reference.evaluator import expect
from rocfuse.checking.selftest.op_cases import cases_of, module_of
from rocfuse.dialects.ops.gathers import CLAMPED
from rocfuse.frontends.vocabulary import folding, tensors
from rocfuse.types.datatypes import DType


def folded(nodes):
    model = model_of(nodes)
    assert op_names(imported(model)) == []
    return on_reference(model)[0]


def test_a_causal_mask_made_from_a_shape_costs_no_op():
    nodes = [
        *(constant(name, n) for name, n in (("zero", 0), ("one", 1), ("axes", [1]))),
        node("Shape", "x", "shape"),
        node("Gather", "shape one", "length"),
        node("Range", "zero length one", "columns"),
        node("Unsqueeze", "columns axes", "rows"),
        node("LessOrEqual", "columns rows", "mask"),
        node("Cast", "mask", "factor", to=TensorProto.FLOAT),
        node("Mul", "x factor"),
    ]
    x = np.ones((4, 4), np.float32)
    assert op_names(imported(model_of(nodes, {"x": x}))) == ["hip.mul"]
    np.testing.assert_array_equal(on_reference(model_of(nodes, {"x": x}), {"x": x})[0], np.tril(x))


def test_a_cast_to_integers_saturates():
    values = constant("x", np.float32([np.inf, -np.inf, np.nan, 3e9, -2.9]))
    result = folded([values, node("Cast", "x", to=TensorProto.INT32)])
    assert result.tolist() == [2**31 - 1, -(2**31), 0, 2**31 - 1, -2]


def test_non_zero_of_a_constant():
    assert folded([constant("x", [[0, 3], [4, 0]]), node("NonZero", "x")]).tolist() == [
        [0, 1],
        [1, 0],
    ]


def without_bad_data(case):
    """Which would be left for a run to report."""
    if "gather" in case.op:
        return replace(case, attributes={**case.attributes, **CLAMPED})
    if case.op in ("hip.div", "hip.mod") and case.inputs[1].dtype.kind in "iu":
        a, b = case.inputs
        return replace(case, inputs=(a, b + (b == 0)))
    return case


@pytest.mark.parametrize("name", sorted(folding.FOLDED - {"tensor.reshape", "tensor.concat"}))
def test_folding_agrees_with_the_reference(name):
    # ONNX has no arithmetic on bools, and one spelling of each integer type.
    is_arithmetic = name in ("hip.add", "hip.sub", "hip.neg", "hip.sign")
    cases = [
        case
        for case in cases_of(name)
        if not (is_arithmetic and case.arrays[0].dtype == bool)
        and not (case.attributes.get("to") == 9 and case.attributes["result"].dtype is DType.UI8)
    ]
    cases = list(map(without_bad_data, cases))
    module, inputs, _ = module_of(cases)
    for case, expected in zip(cases, expect(main_graph(module), inputs)):
        arguments = [
            None if x is None else tensors.constant(x, DType.I64 if isinstance(x, list) else None)
            for x in case.inputs
        ]
        result = tensors.apply(name, *arguments, **case.attributes)
        assert not compare(np.array(result.known), expected), case


def test_a_huge_fill_is_never_stored():
    nodes = [
        constant("shape", [2**17, 2**17]),
        constant("flat", [-1]),
        node("ConstantOfShape", "shape", "ones", value=numpy_helper.from_array(np.float32([1]))),
        node("Add", "ones ones", "twos"),
        node("Transpose", "twos", "turned"),
        node("Reshape", "turned flat"),
    ]
    tracemalloc.start()
    try:
        module = imported(model_of(nodes))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**24
    assert op_names(module) == ["hip.expand"]
    assert "dense<2.000000e+00> : tensor<f32>" in str(module)


def test_a_huge_outer_product_is_left_to_a_kernel():
    line = np.arange(2**17, dtype=np.float32)
    nodes = [constant("column", line[:, None]), constant("row", line), node("Less", "column row")]
    assert op_names(imported(model_of(nodes))) == ["hip.less"]


def test_a_long_range_is_computed_rather_than_stored():
    count = folding.MOST_ELEMENTS + 3
    nodes = [constant("a", 5), constant("b", 5 + count), constant("c", 1), node("Range", "a b c")]
    assert "hip.add" in op_names(imported(model_of(nodes)))
    np.testing.assert_array_equal(on_reference(model_of(nodes))[0], np.arange(5, 5 + count))
