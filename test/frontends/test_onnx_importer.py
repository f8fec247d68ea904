"""The module that the importer writes, and what it says about a model that it cannot import."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support.onnx_models import (
    compute_ops,
    constant,
    function_of,
    graph_of,
    imported,
    model_of,
    node,
    on_reference,
    op_names,
)

import rocfuse
from rocfuse import mlir
from rocfuse.dialects import constants
from rocfuse.frontends.onnx.importer import InputsMustBeConstant
from rocfuse.frontends.onnx.rules.table import RULES

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


def parameters(module):
    ops = mlir.ops_in(mlir.body_of(function_of(module)))
    return [name for op in ops if (name := constants.parameter_name(op))]


def baked(module):
    attributes = module.operation.attributes
    entries = attributes["rocfuse.baked"] if "rocfuse.baked" in attributes else ()  # noqa: SIM401
    return {entry.name: str(entry.attr) for entry in entries}


def message(model, shapes=None):
    with pytest.raises(rocfuse.Error) as caught:
        imported(model, shapes)
    return str(caught.value)


def test_the_function_names_its_inputs_and_results():
    module = imported(model_of([node("Greater", "a b", "more")], {"a": (2, 3), "b": (3,)}, "more"))
    assert (
        '@main_graph(%arg0: !hip.context, %arg1: tensor<2x3xf32> {onnx.name = "a"}, '
        '%arg2: tensor<3xf32> {onnx.name = "b"}) -> (tensor<2x3xi1> {onnx.name = "more"})'
    ) in str(module)


def test_ops_are_located_by_node_and_keep_the_models_order():
    nodes = [node("Exp", "x", "e", name="first"), node("Relu", "x", "r"), node("Sub", "r e")]
    module = imported(model_of([*nodes, node("Sin", "x", "unused")], {"x": X}))
    assert [(op.name, mlir.place(op.location)) for op in compute_ops(module)] == [
        ("hip.exp", "first"),
        ("hip.max", "Relu:r"),
        ("hip.sub", "Sub:y"),
    ]


def test_the_callers_model_is_left_alone():
    model = model_of([node("Add", "x w")], {"x": ("n", 3)}, initializers={"w": X})
    before = model.SerializeToString()
    imported(model, {"x": (2, 3)})
    assert model.SerializeToString() == before


def test_parameters_are_named_and_never_folded():
    nodes = [node("Transpose", "w", "t"), node("Mul", "t two", "s"), node("MatMul", "x s")]
    module = imported(model_of(nodes, {"x": X}, initializers={"w": X, "two": np.float32(2)}))
    assert op_names(module) == ["hip.transpose", "hip.mul", "hip.matmul"]
    assert parameters(module) == ["w"]
    assert baked(module) == {"two": "dense<2.000000e+00> : tensor<f32>"}


def test_integer_data_is_a_parameter_unless_it_could_be_a_shape():
    stored = {"table": np.arange(2000), "codes": np.int8([1, 2]), "shape": np.int64([3, 2])}
    nodes = [node("Reshape", "x shape"), node("Neg", "table", "a"), node("Neg", "codes", "b")]
    module = imported(model_of(nodes, {"x": X}, "y a b", stored))
    assert parameters(module) == ["table", "codes"]
    assert baked(module) == {"shape": "dense<[3, 2]> : tensor<2xi64>"}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "bool", "uint8", "int64"])
def test_a_baked_value_keeps_its_type(dtype):
    model = model_of([node("Identity", "one")], initializers={"one": np.ones(1).astype(dtype)})
    assert baked(imported(model))["one"].startswith(("dense<1>", "dense<1.0", "dense<true>"))


def test_a_parameter_that_decides_a_shape_is_baked():
    stored = {"head": np.float32([1, 1]), "tail": np.float32([1, 2])}
    nodes = [node("Mul", "head tail", "scales"), node("Resize", "x _ scales")]
    model = model_of(nodes, {"x": X}, initializers=stored)
    module = imported(model)
    assert (set(baked(module)), parameters(module)) == ({"head", "tail"}, [])
    np.testing.assert_array_equal(on_reference(model, {"x": X})[0], X.repeat(2, 1))


def test_an_initializer_that_is_also_an_input_is_a_parameter():
    module = imported(model_of([node("Add", "x w")], {"x": X, "w": X}, initializers={"w": X}))
    assert (len(mlir.body_of(function_of(module)).arguments), parameters(module)) == (2, ["w"])


def test_a_sparse_initializer_is_made_dense():
    model = model_of([node("Identity", "w")])
    values = onnx.numpy_helper.from_array(np.float32([5, 7]), "w")
    indices = onnx.numpy_helper.from_array(np.int64([[0, 1], [1, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    assert on_reference(model)[0].tolist() == [[0, 5], [7, 0]]


SYMBOLIC = model_of([node("Add", "a b")], {"a": ("n", 3), "b": ("n", 1)})


def test_pinning_a_symbol_pins_it_in_every_input():
    assert "%arg2: tensor<5x1xf32>" in str(imported(SYMBOLIC, {"a": (5, 3)}))


def test_a_symbol_that_is_pinned_to_two_values_stays_open_elsewhere():
    nodes = [node("MatMul", "a b"), node("Neg", "c", "z")]
    model = model_of(nodes, {"a": ("n", "n"), "b": ("n", 1), "c": ("n",)}, "y z")
    program = rocfuse.compile(model, shapes={"a": (2, 3), "b": (3, 1)})
    y, z = program.run([X, np.ones((3, 1), np.float32), X.ravel()], device="sim")
    assert (y.tolist(), z.tolist()) == ([[-3], [6]], [2, 1, 0, -1, -2, -3])


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"c": (1,)}, "a shape is given for 'c', but the model's inputs are 'a', 'b'"),
        ({"a": (2, 4)}, "input 'a' has the shape ['n', 3], so it cannot be [2, 4]"),
        ({"a": (2,)}, "so it cannot be [2]"),
        ({"a": (2, 3), "b": (4, 1)}, "Add cannot broadcast 2x3 with 4x1"),
        ({"a": (-1, 3)}, "negative extent"),
        ({"a": "2x3"}, "not a sequence of integers"),
        ({"a": (2**62, 3)}, "too large"),
    ],
)
def test_bad_shapes_are_refused(shapes, words):
    assert words in message(SYMBOLIC, shapes)


def test_one_error_lists_everything_that_is_unsupported():
    branch = graph_of([node("Det", "x", "d", name="inner")], outputs="d")
    nodes = [
        node("MaxRoiPool", "x x", "a", name="roi1"),
        node("MaxRoiPool", "a a", "b", name="roi2"),
        node("Magic", "b", "c", domain="acme"),
        node("Pad", "c c", "d", mode="mirror", name="pad"),
        node("Cast", "d", "e", to=TensorProto.FLOAT8E8M0, name="narrow"),
        node("If", "e", "f", then_branch=branch, else_branch=branch),
        constant("sizes", [3, 4]),
        node("HannWindow", "sizes", "g", name="window"),
        node("Add", "f g"),
    ]
    assert message(model_of(nodes, {"x": X})).splitlines() == [
        "the model cannot be imported:",
        "  MaxRoiPool is not supported (nodes 'roi1', 'roi2')",
        "  acme.Magic is not supported (node 'Magic:c')",
        "  Pad has the unsupported mode = 'mirror' (node 'pad')",
        "  Cast has the unsupported element type float8e8m0 (node 'narrow')",
        "  Det is not supported (node 'inner')",
        "  HannWindow is defined by Range, which needs one value for 'limit' (node 'window')",
    ]


def test_inputs_that_must_be_constant_are_named():
    nodes = [node("Abs", "s", "t"), node("Unsqueeze", "x t"), node("ReduceSum", "x axes", "z")]
    inputs = {"x": X, "s": np.int64([3, 2]), "axes": np.int64([0])}
    with pytest.raises(
        InputsMustBeConstant, match="Unsqueeze needs a constant for 'axes'"
    ) as caught:
        imported(model_of(nodes, inputs, "y z"))
    assert caught.value.names == ("s", "axes")
    with pytest.raises(rocfuse.Error) as caught:
        imported(model_of([*nodes, node("Det", "x", "d")], inputs, "y z d"))
    assert not isinstance(caught.value, InputsMustBeConstant)


@pytest.mark.parametrize(
    ("nodes", "opset", "words"),
    [
        ([node("Add", "x missing")], 21, "reads 'missing', which nothing before it defines"),
        ([node("Relu", "x", "z")], 21, "output 'y' reads 'y', which nothing"),
        ([node("Neg", "y", "z"), node("Neg", "z")], 21, "which nothing before it defines"),
        ([node("Neg", "x"), node("Abs", "x")], 21, "the model defines 'y' twice"),
        ([node("Add", "x")], 21, "needs 2 inputs, but has 1"),
        ([node("Relu", "x x")], 21, "takes at most 1 inputs"),
        ([node("Relu", "x", alpha=1.0)], 21, "has the unknown attribute 'alpha'"),
        ([node("Softmax", "x", axis=1.0)], 21, "has the wrong type for the attribute 'axis'"),
        ([node("Softmax", "x", axis=2)], 21, "out of range for rank 2"),
        ([node("Concat", "x x")], 21, "needs the attribute 'axis'"),
        ([node("MatMul", "x x")], 21, "cannot multiply 2x3 by 2x3"),
        ([node("Not", "x")], 21, "does not take f32 for 'X'"),
        ([constant("i", 2), node("Gather", "x i")], 21, "has an index outside an axis of 2"),
        ([node("Gelu", "x")], 13, "does not exist in opset 13"),
        ([node("Add", "x x")], 6, "is of opset 6, but opsets 7 to"),
        ([node("Add", "x x")], 99, "is of opset 99"),
        ([node("Gelu", "x", domain="com.microsoft", k=1)], 21, "unsupported attribute 'k'"),
    ],
)
def test_an_invalid_node_is_refused(nodes, opset, words):
    assert words in message(model_of(nodes, {"x": X}, opset=opset))


def test_an_output_of_the_wrong_type_is_refused():
    model = model_of([node("Relu", "x")], {"x": X})
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.INT32
    assert message(model) == "output 'y' is declared as i32, but the graph gives f32"


def test_a_long_chain_needs_no_recursion():
    nodes = [node("Neg", f"v{n}", f"v{n + 1}") for n in range(3000)]
    assert len(op_names(imported(model_of(nodes, {"v0": X}, "v3000")))) == 3000


def test_the_manual_lists_exactly_the_ops_that_have_rules():
    manual = (Path(__file__).parents[2] / "docs/guide/onnx.md").read_text()
    rows = manual.partition("| Family | Ops |\n|---|---|\n")[2].partition("\n\n")[0].splitlines()
    listed = {name.strip() for row in rows for name in row.split("|")[2].split(",")}
    assert listed == {key.removeprefix("com.microsoft.") for key in RULES}
