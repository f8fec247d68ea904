"""Forms that ONNX's operator tests leave out, against onnxruntime or NumPy."""

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, helper
from support.onnx_models import (
    assert_matches_onnxruntime,
    compute_ops,
    constant,
    graph_of,
    imported,
    model_of,
    node,
    normal,
    on_reference,
    op_names,
)

import rocfuse
from rocfuse import mlir


def run(one_node, opset=21, **inputs):
    return on_reference(model_of([one_node], inputs, opset=opset), inputs)[0]


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 4, 5, 6), (4, 3, 4, 4), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ((1, 6, 4, 5), (6, 2, 3, 2), {"strides": [2, 3], "group": 3, "output_padding": [1, 2]}),
        (
            (1, 2, 4, 5),
            (2, 2, 3, 3),
            {"strides": [3, 2], "dilations": [2, 3], "pads": [0, 5, 3, 1]},
        ),
        ((1, 2, 9), (2, 3, 2), {"strides": [4], "pads": [9, 2]}),
        ((1, 2, 3, 2, 3), (2, 2, 2, 3, 1), {"strides": [2, 1, 2]}),
        ((1, 2, 4, 4), (2, 1, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ((1, 2, 4, 4), (2, 1, 3, 3), {"strides": [2, 2], "output_shape": [8, 6]}),
    ],
)
def test_conv_transpose(x, w, attributes):
    inputs = {"x": normal(*x), "w": normal(*w), "b": normal(w[1] * attributes.get("group", 1))}
    assert_matches_onnxruntime([node("ConvTranspose", "x w b", **attributes)], inputs)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_automatic_padding(auto_pad):
    geometry = {"strides": [2, 3], "auto_pad": auto_pad, "kernel_shape": [3, 4]}
    nodes = [node("Conv", "x w", **geometry), node("AveragePool", "x", "z", **geometry)]
    assert_matches_onnxruntime(nodes, {"x": normal(1, 2, 8, 10), "w": normal(3, 2, 3, 4)}, "y z")


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("scales", [(2, 3), (0.7, 0.6), (1.5, 0.1)])
@pytest.mark.parametrize(
    "transform", ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
)
def test_resize(mode, scales, transform):
    if (mode, scales[1], transform) == ("cubic", 0.1, "pytorch_half_pixel"):
        scales = (1.5, 0.2)  # For one cubic sample, onnxruntime and ONNX's own tests disagree.
    resize = node(
        "Resize", "x _ s", mode=mode, coordinate_transformation_mode=transform, nearest_mode="floor"
    )
    stored = {"s": np.float32([1, 1, *scales])}
    assert_matches_onnxruntime([resize], {"x": normal(1, 2, 10, 10)}, initializers=stored)


def test_a_whole_upscale_is_only_an_index_map():
    stored = {"s": np.float32([1, 1, 2, 2])}
    model = model_of([node("Resize", "x _ s")], {"x": (1, 2, 3, 4)}, initializers=stored)
    assert {name for name in op_names(imported(model)) if name.startswith("hip")} == {"hip.expand"}


@pytest.mark.parametrize(
    ("opset", "one_node"),
    [
        (9, node("Slice", "x", starts=[1, -3], ends=[2, 99], axes=[0, 3])),
        (9, node("Pad", "x", pads=[0, 0, 1, 2, 0, 0, -1, 1], value=1.5)),
        (9, node("Clip", "x", min=-0.5)),
        (9, node("Upsample", "x s", mode="linear")),
        (9, node("Upsample", "x s")),
        (9, node("TopK", "x", "y i", k=3)),
        (10, node("Resize", "x s")),
        (11, node("Softmax", "x")),
        (11, node("LogSoftmax", "x", axis=2)),
        (11, node("Hardmax", "x", axis=-2)),
        (11, node("Split", "x", "y z", axis=-1, split=[1, 4])),
        (11, node("Unsqueeze", "x", axes=[-1, 1])),
        (11, node("ReduceSum", "x", axes=[0, -1], keepdims=0)),
        (13, node("MeanVarianceNormalization", "x")),
        (14, node("HardSwish", "x")),
    ],
    ids=lambda value: getattr(value, "op_type", value),
)
def test_older_opsets(opset, one_node):
    options = {"opset": opset, "initializers": {"s": np.float32([1, 1, 1.5, 2])}}
    outputs = " ".join(one_node.output)
    assert_matches_onnxruntime([one_node], {"x": normal(2, 3, 4, 5)}, outputs, **options)


@pytest.mark.parametrize(
    ("one_node", "outputs"),
    [
        (node("Gelu", "x"), "y"),
        (node("BiasGelu", "x b"), "y"),
        (node("FastGelu", "x b"), "y"),
        (node("QuickGelu", "x"), "y"),
        (node("SkipLayerNormalization", "x s g b b", "y _ _ z", epsilon=1e-3), "y z"),
        (node("SkipLayerNormalization", "x s g"), "y"),
        (node("SkipSimplifiedLayerNormalization", "x s g b", "y _ _ z"), "y z"),
        (node("FusedMatMul", "x s", transB=1, alpha=0.5), "y"),
        (node("FusedMatMul", "x s", transA=1, transBatchA=1, transBatchB=1), "y"),
        (node("SimplifiedLayerNormalization", "x g", epsilon=1e-3), "y"),
    ],
    ids=lambda value: getattr(value, "op_type", value),
)
def test_onnxruntimes_own_ops(one_node, outputs):
    if one_node.op_type != "SimplifiedLayerNormalization":
        one_node.domain = "com.microsoft"
    x = normal(2, 3, 8)
    inputs = {"x": x, "s": np.cos(x), "g": normal(8), "b": normal(9)[1:]}
    assert_matches_onnxruntime([one_node], inputs, outputs)


@pytest.mark.parametrize(("alpha", "a", "b"), [(2.0**-20, 2.0**-10, 2.0**15), (2.0**10, 256, 0.01)])
def test_a_fused_matmul_scales_its_sums(alpha, a, b):
    product = node("FusedMatMul", "a b", alpha=alpha)
    product.domain = "com.microsoft"
    y = run(product, a=np.full((1, 4), a, np.float16), b=np.full((4, 1), b, np.float16))
    np.testing.assert_allclose(y, 4 * alpha * a * b, rtol=1e-3)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ij,jk,kl", [(2, 3), (3, 4), (4, 5)]),
        ("...ij,...jk->...ki", [(2, 1, 3, 4), (5, 4, 2)]),
        ("iij,jk->ik", [(3, 3, 2), (2, 4)]),
        ("iii->", [(3, 3, 3)]),
        ("ab,ab,b->a", [(2, 3), (2, 1), (3,)]),
        ("aB,c", [(2, 3), (4,)]),
    ],
)
def test_einsum(equation, shapes):
    inputs = {f"x{n}": normal(*shape) for n, shape in enumerate(shapes)}
    result = run(node("Einsum", " ".join(inputs), equation=equation), **inputs)
    np.testing.assert_allclose(
        result, np.einsum(equation, *inputs.values()), 1e-4, 1e-5, strict=True
    )


@pytest.mark.parametrize("length", [8, 129, 2500])
@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 1)])
def test_a_long_cumulative_sum(length, exclusive, reverse):
    x = (normal(2, length, 3) * 100).astype(np.int64)
    nodes = [constant("axis", 1), node("CumSum", "x axis", exclusive=exclusive, reverse=reverse)]
    assert_matches_onnxruntime(nodes, {"x": x})


@pytest.mark.parametrize("is_known", [False, True])
@pytest.mark.parametrize("reduction", ["none", "add", "max"])
def test_scatters(is_known, reduction):
    indices = {"i": np.int64([[[3, 0]], [[-2, 1]]]), "j": np.int64([[1, -1], [0, 2], [3, 0]])}
    inputs = {"x": normal(4, 3, 5), "u": normal(2, 1, 2), "v": normal(3, 5)}
    nodes = [
        node("ScatterElements", "x i u", reduction=reduction),
        node("ScatterND", "x j v", "z", reduction=reduction),
    ]
    stored, fed = (indices, {}) if is_known else ({}, indices)
    assert_matches_onnxruntime(nodes, inputs | fed, "y z", initializers=stored)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "min"])
def test_scatters_of_many_updates_to_few_places(reduction):
    generator = np.random.default_rng(0)
    inputs = {"x": normal(9, 3, 5), "u": normal(40, 2, 5), "v": normal(20, 5)}
    inputs |= {"i": generator.integers(-4, 3, (40, 2, 5)), "j": generator.integers(-3, 2, (20, 2))}
    nodes = [
        node("ScatterElements", "x i u", reduction=reduction),
        node("ScatterND", "x j v", "z", reduction=reduction),
        node("ScatterElements", "x k w", "across", axis=1, reduction=reduction),
    ]
    inputs |= {"k": generator.integers(-3, 3, (8, 11, 5)), "w": normal(8, 11, 5)}
    assert_matches_onnxruntime(nodes, inputs, "y z across")


@pytest.mark.parametrize("largest", [0, 1])
def test_selections_and_scans_of_constants_are_folded(largest):
    x = np.float16([[1, np.nan, 3, 3, -0.0, 0, np.nan, -2, 7, 1]])
    nodes = [node("TopK", "x k", "y i", largest=largest), node("CumSum", "i one", "z")]
    nodes = [constant("k", [9]), constant("one", 1), *nodes]
    folded = model_of([constant("x", x), *nodes], {}, "y i z")
    assert not op_names(imported(folded))
    expected = on_reference(model_of(nodes, {"x": x}, "y i z"), {"x": x})
    for actual, wanted in zip(on_reference(folded), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


def test_top_k_puts_nan_first_and_keeps_ties_in_order():
    inputs = {"x": np.float32([1, np.nan, 3, 3, np.nan, 0])}
    model = model_of([constant("k", [5]), node("TopK", "x k", "y i")], inputs, "i")
    assert on_reference(model, inputs)[0].tolist() == [1, 4, 2, 3, 0]


@pytest.mark.parametrize(("k", "expected"), [(1, [[2], [1], [0]]), (2, [[2, 3], [1, 0], [0, 1]])])
def test_the_smallest_are_numbers_before_nan(k, expected):
    nan = np.nan
    inputs = {"x": np.float32([[3, nan, 1, 2], [nan, np.inf, nan, nan], [nan] * 4])}
    model = model_of([constant("k", [k]), node("TopK", "x k", "y i", largest=0)], inputs, "i")
    assert on_reference(model, inputs)[0].tolist() == expected


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_a_pad_crops_first(mode):
    nodes = [constant("p", [2, -3, -2, 3]), node("Pad", "x p", mode=mode)]
    assert_matches_onnxruntime(nodes, {"x": normal(5, 7)})


def test_a_pad_cannot_reflect_what_it_crops():
    model = model_of([constant("p", [3, -2]), node("Pad", "x p", mode="reflect")], {"x": (5,)})
    with pytest.raises(rocfuse.Error, match="crops away some of what it should reflect"):
        imported(model)


def test_decomposed_f16_ops_do_not_overflow():
    x = np.full(300, 300, np.float16)
    assert run(node("LpNormalization", "x", p=1), x=x)[0] == np.float16(1 / 300)
    assert run(node("ReduceLogSum", "x"), x=x)[0] == np.float16(np.log(90_000))
    assert run(node("Mean", "x x"), x=x * np.float16(200))[0] == 60_000


def test_a_negative_base_with_a_whole_exponent():
    assert run(node("Pow", "x e"), x=np.float32([-2]), e=np.int64([3])).tolist() == [-8]


def function(name, nodes, **options):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, ["a"], ["b"], nodes, opsets, **options)


def referring(one_node, name, outer):
    reference = AttributeProto(name=name, ref_attr_name=outer, type=AttributeProto.FLOAT)
    one_node.attribute.append(reference)
    return one_node


def test_local_functions_nest_and_pass_attributes_on():
    leak = referring(node("LeakyRelu", "a", "b", name="leak"), "alpha", "slope")
    call = referring(node("Inner", "a", "b", domain="local", name="in"), "slope", "amount")
    functions = [
        function("Inner", [leak], attribute_protos=[helper.make_attribute("slope", 0.5)]),
        function("Outer", [call], attributes=["amount"]),
    ]
    nodes = [
        node("Outer", "x", domain="local", name="one", amount=0.25),
        node("Outer", "x", "z", domain="local", name="two"),
    ]
    inputs = {"x": np.float32([-4])}
    model = model_of(nodes, inputs, "y z", functions=functions)
    assert [y.item() for y in on_reference(model, inputs)] == [-1, -2]
    module = imported(model)
    assert [mlir.place(op.location) for op in compute_ops(module)] == ["one/in/leak", "two/in/leak"]


def test_a_recursive_function_is_refused():
    functions = [function("Again", [node("Again", "a", "b", domain="local")])]
    model = model_of([node("Again", "x", domain="local")], {"x": (1,)}, functions=functions)
    with pytest.raises(rocfuse.Error, match="recursive"):
        imported(model)


def branch(op_type, weights):
    return graph_of([node(op_type, "x w", "r")], outputs="r", initializers={"w": weights})


@pytest.mark.parametrize("condition", [True, False])
def test_a_branch_on_an_input_selects(condition):
    choice = node(
        "If", "c", then_branch=branch("Add", normal(3)), else_branch=branch("Mul", normal(1, 3))
    )
    inputs = {"c": np.array(condition), "x": normal(2, 3)}
    expected = inputs["x"] + normal(3) if condition else inputs["x"] * normal(1, 3)
    np.testing.assert_array_equal(run(choice, **inputs), expected)


def test_a_branch_that_is_never_taken_may_be_unsupported():
    choice = node(
        "If", "c", then_branch=branch("Add", normal(3)), else_branch=branch("MaxRoiPool", 0)
    )
    assert op_names(imported(model_of([constant("c", True), choice], {"x": (3,)}))) == ["hip.add"]


def test_a_loop_ends_on_a_constant_or_on_data():
    def looping(condition):
        nodes = [node("Add", "v v", "next"), condition]
        body = graph_of(nodes, {"i": np.int64(0), "c": np.True_, "v": ()}, "more next v")
        start = [constant("go", True), constant("two", 2), constant("ten", np.float32(10))]
        return model_of([*start, node("Loop", "_ go x", "y all", body=body)], {"x": ()}, "y all")

    results = on_reference(looping(node("Less", "i two", "more")), {"x": np.float32(1)})
    assert [y.tolist() for y in results] == [8, [1, 2, 4]]
    results = on_reference(looping(node("Less", "v ten", "more")), {"x": np.float32(1)})
    assert [y.tolist() for y in results] == [32, [1, 2, 4, 8, 16]]


def test_sequences_inside_the_graph():
    nodes = [
        constant("size", 2),
        constant("first", 0),
        node("SplitToSequence", "x size", "parts", axis=1),
        node("SequenceAt", "parts first", "head"),
        node("SequenceErase", "parts first", "tail"),
        node("SequenceInsert", "tail head", "rotated"),
        node("ConcatFromSequence", "rotated", axis=-1),
        node("SequenceLength", "rotated", "n"),
        node("Cast", "n", "z", to=TensorProto.FLOAT),
    ]
    assert_matches_onnxruntime(nodes, {"x": normal(2, 5)}, "y z")
