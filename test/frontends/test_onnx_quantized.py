"""Quantised ONNX nodes, against NumPy in 64 bits and against onnxruntime."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.onnx_models import (
    compute_ops,
    function_of,
    imported,
    model_of,
    node,
    normal,
    on_onnxruntime,
    on_reference,
    on_reference_with_symbols,
    op_names,
)
from support.quantized import assert_within_one_step, integers, middle, scales

import rocfuse
from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.dialects.graph import is_weight
from rocfuse.dialects.symbols import substitute_in
from rocfuse.passes.pack_weights import PackWeights
from rocfuse.passes.simplify import Simplify
from rocfuse.passes.split_rows import SplitRows

pytestmark = pytest.mark.sweep

I8, U8, F32 = np.int8, np.uint8, np.float32
SIGNS = pytest.mark.parametrize(("left", "right"), [(I8, I8), (U8, I8), (I8, U8), (U8, U8)])


def microsoft(op_type, inputs, outputs="y", **attributes):
    return node(op_type, inputs, outputs, domain="com.microsoft", **attributes)


@SIGNS
@pytest.mark.parametrize("as_weights", [True, False])
@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 300), (300, 7), (), ()],
        [(2, 5, 9), (9, 7), (5,), (7,)],
        [(2, 5, 9), (2, 9, 7), (2, 5, 1), (2, 1, 7)],
        [(9,), (9, 7), (), (1,)],
        [(5, 9), (9,), (), ()],
    ],
)
def test_the_sums_of_a_matmul_are_exact(left, right, as_weights, shapes):
    a, b, za, zb = (integers(t, *shape) for t, shape in zip((left, right) * 2, shapes))
    inputs, rest = {"a": a}, {"b": b, "za": za, "zb": zb}
    inputs, stored = (inputs, rest) if as_weights else (inputs | rest, {})
    model = model_of([node("MatMulInteger", "a b za zb")], inputs, initializers=stored)
    rows = za[:, None] if za.ndim == 1 else za
    expected = (a.astype(np.int64) - rows) @ (b.astype(np.int64) - zb)
    np.testing.assert_array_equal(
        on_reference(model, inputs)[0], expected.astype(np.int32), strict=True
    )


def exact_conv(x, w, pads, stride, group):
    x = np.pad(x, [(0, 0), (0, 0), pads[::2], pads[1::2]])
    windows = sliding_window_view(x, w.shape[2:], (2, 3))[:, :, ::stride, ::stride]
    parts = zip(np.split(windows, group, 1), np.split(w, group))
    return np.concatenate([np.einsum("nchwij,fcij->nfhw", *pair) for pair in parts], 1)


@SIGNS
@pytest.mark.parametrize(("group", "per_filter"), [(1, ()), (1, (8,)), (2, (8,)), (8, (8,))])
def test_a_convolution_is_padded_with_its_zero_point(left, right, group, per_filter):
    x, w, zw = (
        integers(left, 2, 8, 5, 6),
        integers(right, 8, 8 // group, 3, 2),
        integers(right, *per_filter),
    )
    conv = node("ConvInteger", "x w zx zw", pads=[1, 2, 0, 1], strides=[2, 2], group=group)
    model = model_of([conv], {"x": x}, initializers={"w": w, "zx": middle(left, 9), "zw": zw})
    centred = x.astype(np.int64) - middle(left, 9), w.astype(np.int64) - zw.reshape(-1, 1, 1, 1)
    expected = exact_conv(*centred, [1, 2, 0, 1], 2, group)
    np.testing.assert_array_equal(on_reference(model, {"x": x})[0], expected)


@pytest.mark.parametrize("size", [6, 7])
def test_pads_that_depend_on_a_symbol_hold_the_zero_point(size):
    x, stored = integers(U8, 1, 2, size, size), {"w": integers(I8, 3, 2, 3, 3), "zx": U8(77)}
    conv = node("ConvInteger", "x w zx", auto_pad="SAME_UPPER", strides=[2, 2])
    model = model_of([conv], {"x": x}, initializers=stored)
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    pads = [size % 2, size % 2, 1, 1]
    expected = exact_conv(x.astype(np.int64) - 77, stored["w"].astype(np.int64), pads, 2, 1)
    np.testing.assert_array_equal(on_reference_with_symbols(model, {"x": x})[0], expected)


def linear_cases(t):
    """A node, its data, and its other inputs. `s`, `z`, `t` and `u` are scales and zero points."""
    image, rows = integers(t, 2, 4, 6, 5), integers(t, 6, 10)
    filters = {"w": integers(I8, 3, 4, 3, 3), "ws": scales(3, around=1e-3), "wz": np.zeros(3, I8)}
    filters["b"] = integers(np.int16, 3).astype(np.int32)
    columns = {**filters, "w": integers(I8, 10, 3)}
    other = {"w": integers(t, 10), "ws": F32(0.03), "wz": middle(t, -20)}
    fractions = {"t": F32(1 / 256), "u": middle(t, -128)}
    window = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "strides": [2, 1]}
    last = {"channels_last": 1}
    return {
        "conv": (node("QLinearConv", "x s z w ws wz t u b", **window), image, filters),
        "conv_last": (
            microsoft("QLinearConv", "x s z w ws wz t u b", **window, **last),
            integers(t, 2, 6, 5, 4),
            filters,
        ),
        "matmul": (node("QLinearMatMul", "x s z w ws wz t u"), rows, columns),
        "gemm": (
            microsoft("QGemm", "x s z w ws wz b t u", alpha=0.7, transA=1, transB=1),
            rows.T.copy(),
            {**columns, "w": integers(I8, 3, 10)},
        ),
        "add": (microsoft("QLinearAdd", "x s z w ws wz t u"), rows, other),
        "mul": (microsoft("QLinearMul", "x s z w ws wz t u"), rows, other),
        "sigmoid": (microsoft("QLinearSigmoid", "x s z t u"), rows, fractions),
        "leaky": (microsoft("QLinearLeakyRelu", "x s z t u", alpha=0.3), rows, {}),
        "softmax": (microsoft("QLinearSoftmax", "x s z t u", axis=1, opset=13), image, fractions),
        "old_softmax": (
            microsoft("QLinearSoftmax", "x s z t u", axis=2, opset=11),
            image,
            fractions,
        ),
        "pool": (microsoft("QLinearAveragePool", "x s z t u", **window), image, {}),
        "pool_last": (
            microsoft("QLinearAveragePool", "x s z t u", **window, **last, count_include_pad=1),
            image,
            {},
        ),
        "global": (microsoft("QLinearGlobalAveragePool", "x s z t u"), image, {}),
        "global_last": (microsoft("QLinearGlobalAveragePool", "x s z t u", **last), image, {}),
        "where": (
            microsoft("QLinearWhere", "c x s z w ws wz t u"),
            rows,
            {**other, "c": rows % 3 == 0},
        ),
        "concat": (
            microsoft("QLinearConcat", "t u x s z w ws wz", axis=0),
            rows,
            {**other, "w": integers(t, 2, 10)},
        ),
    }


@pytest.mark.parametrize("t", [I8, U8])
@pytest.mark.parametrize("name", linear_cases(I8))
def test_a_requantised_value_is_within_one_step(name, t):
    proto, x, others = linear_cases(t)[name]
    stored = {"s": F32(0.02), "z": middle(t, 5), "t": F32(0.031), "u": middle(t, -3), **others}
    if "w" in stored and stored["w"].dtype != t:
        stored["w"] = stored["w"] // 2  # onnxruntime's mixed products saturate on some CPUs
    model = model_of([proto], {"x": x}, initializers=stored)
    assert_within_one_step(on_reference(model, {"x": x})[0], on_onnxruntime(model, {"x": x})[0])


def test_a_quantised_mean():
    x, stored = integers(U8, 6, 10), {"s": F32(0.5), "z": U8(100), "t": F32(0.25), "u": U8(60)}
    mean = microsoft("QLinearReduceMean", "x s z t u", axes=[1], keepdims=0)
    [y] = on_reference(model_of([mean], {"x": x}, initializers=stored), {"x": x})
    assert_within_one_step(y, np.clip(np.rint((x.mean(1) - 100) * 2 + 60), 0, 255).astype(U8))


def float_cases():
    weights = {"w": integers(I8, 8, 12) // 2, "ws": scales(12), "wz": integers(I8, 12) // 9}
    dense = {**weights, "b": normal(12), "s": F32(0.01), "z": U8(120)}
    tokens, heads = integers(U8, 2, 5, 8), {"num_heads": 2}
    tables = {
        name: integers(U8, rows, 8) for name, rows in {"word": 9, "place": 7, "kind": 2}.items()
    }
    tables |= {"g": integers(U8, 8), "b": integers(U8, 8)[::-1], "s": F32(0.01), "z": U8(120)}
    ids = np.arange(10, dtype=np.int32).reshape(2, 5) % 9
    return {
        "quantize": (node("DynamicQuantizeLinear", "x", "y s z"), normal(3, 50), {}),
        "quantize_positive": (node("DynamicQuantizeLinear", "x", "y s z"), abs(normal(9)) + 1, {}),
        "quantize_zeros": (node("DynamicQuantizeLinear", "x", "y s z"), np.zeros(9, F32), {}),
        "dynamic": (microsoft("DynamicQuantizeMatMul", "x w ws wz b"), normal(2, 5, 8), dense),
        "to_float": (microsoft("MatMulIntegerToFloat", "x w s ws z wz b"), tokens, dense),
        "gemm": (microsoft("QGemm", "x s z w ws wz"), tokens[0], dense),
        "attention": (
            microsoft("QAttention", "x w b s ws m z wz", **heads),
            tokens,
            {**dense, "m": np.array([5, 3], np.int32)},
        ),
        "attention_past": (
            microsoft("QAttention", "x w b s ws _ z wz p", "y present", **heads, unidirectional=1),
            tokens,
            {**dense, "p": normal(2, 2, 2, 3, 2)},
        ),
        "embedding": (
            microsoft(
                "QEmbedLayerNormalization", "x k word place kind g b m" + " s" * 5 + " z" * 5, "y n"
            ),
            ids,
            {**tables, "k": ids % 2, "m": (ids < 7).astype(np.int32)},
        ),
    }


@pytest.mark.parametrize("name", float_cases())
def test_ops_that_give_floats_or_choose_their_scale(name):
    proto, x, stored = float_cases()[name]
    model = model_of([proto], {"x": x}, " ".join(proto.output), stored)
    results = zip(on_reference(model, {"x": x}), on_onnxruntime(model, {"x": x}), strict=True)
    for actual, expected in results:
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5, strict=True)


@pytest.mark.parametrize("per_gate", [(), (16,)])
def test_an_lstm_projects_its_input_in_integers(per_gate):
    """onnxruntime quantises the state too, which makes it the less exact after the first step."""
    x, s, z = normal(5, 3, 6), scales(2, *per_gate, around=0.005), np.zeros((2, *per_gate), I8)
    stored = {
        "w": integers(I8, 2, 6, 16) // 2,
        "r": integers(I8, 2, 4, 16) // 2,
        "b": normal(2, 32),
    }
    lstm = microsoft(
        "DynamicQuantizeLSTM", "x w r b _ _ _ _ s z s z", direction="bidirectional", hidden_size=4
    )
    model = model_of([lstm], {"x": x}, initializers={**stored, "s": s, "z": z})
    (actual, names), [expected] = simplified(model, x), on_onnxruntime(model, {"x": x})
    assert "rocfuse.quantized_matmul" in names
    np.testing.assert_allclose(actual[0, 0], expected[0, 0], atol=1e-5)
    np.testing.assert_allclose(actual, expected, atol=2e-3, strict=True)


def simplified(model, x):
    module = imported(model)
    Simplify().run(module)
    return evaluate(function_of(module), [x])[0], op_names(module)


def qdq(product, x, w, axis, before=(), **others):
    channels = () if axis is None else (w.shape[axis],)
    zero = np.array(middle(w.dtype.type) + integers(U8, *channels) % 5, w.dtype)
    stored = {"s": F32(0.02), "z": middle(x.dtype.type, 11), "ws": scales(*channels), "wz": zero}
    nodes = [
        node("DequantizeLinear", "x s z", "a"),
        node("DequantizeLinear", "w ws wz", "b", axis=axis or 0),
        *before,
        product,
    ]
    return model_of(nodes, {"x": x}, initializers={"w": w, **stored, **others})


def transposed(kernel, **attributes):
    return (
        node("ConvTranspose", "a b c", **attributes),
        (2, 4, 3, 4),
        (4, 6 // attributes.get("group", 1), *kernel),
        1,
    )


QDQ = {
    "matmul": (node("MatMul", "a b"), (2, 5, 200), (200, 6), 1),
    "gemm": (node("Gemm", "a b c", transA=1, transB=1, alpha=0.5, beta=2.0), (200, 5), (6, 200), 0),
    "conv": (node("Conv", "a b c", pads=[1, 2, 1, 0], group=2), (2, 16, 5, 5), (6, 8, 3, 3), 0),
    "conv_per_tensor": (
        node("Conv", "a b", pads=[2, 2], dilations=[2]),
        (1, 32, 7),
        (6, 32, 3),
        None,
    ),
    "doubling": transposed((4, 4), strides=[2, 2], pads=[1, 1, 1, 1]),
    "ragged_phases": transposed(
        (3, 5), strides=[2, 3], pads=[0, 4, 1, 0], output_padding=[1, 2], group=2
    ),
    "gaps": transposed((1, 4), strides=[3, 1]),
}


@SIGNS
@pytest.mark.parametrize("name", QDQ)
def test_a_product_of_dequantised_bytes_is_done_in_integers(name, left, right):
    product, image, weights, axis = QDQ[name]
    x = integers(left, *image)
    model = qdq(product, x, integers(right, *weights), axis, c=normal(6))
    actual, names = simplified(model, x)
    assert any("quantized" in name for name in names)
    np.testing.assert_allclose(actual, on_onnxruntime(model, {"x": x})[0], atol=1e-4, strict=True)


@pytest.mark.parametrize("name", ["matmul", "conv", "doubling", "ragged_phases", "gaps"])
def test_such_a_product_takes_open_extents(name):
    product, image, weights, axis = QDQ[name]
    x = integers(U8, *image)
    model = qdq(product, x, integers(U8, *weights), axis, c=normal(6))
    for number in (0, 1 if name == "matmul" else 2):
        model.graph.input[0].type.tensor_type.shape.dim[number].dim_param = f"n{number}"
    Simplify().run(module := imported(model))
    assert any("quantized" in name for name in op_names(module))
    substitute_in(function_of(module), {f"n{number}": n for number, n in enumerate(image)})
    [actual], [expected] = evaluate(function_of(module), [x]), on_onnxruntime(model, {"x": x})
    np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("scale", "window", "pooled"),
    [
        (0.02, {"pads": [1, 1, 1, 1], "ceil_mode": 1}, "ui8"),
        (-0.02, {}, "f32"),
        (0.02, {"pads": [1, 1, 1, 1], "dilations": [2, 2]}, "f32"),
    ],
)
def test_a_maximum_is_taken_of_the_bytes_where_that_is_the_same(scale, window, pooled):
    x = integers(U8, 2, 4, 7, 8)
    nodes = [
        node("DequantizeLinear", "x s z", "a"),
        node("MaxPool", "a", kernel_shape=[3, 3], strides=[2, 2], **window),
    ]
    model = model_of(nodes, {"x": x}, initializers={"s": F32(scale), "z": U8(200)})
    Simplify().run(module := imported(model))
    [pool] = (op for op in compute_ops(module) if op.name == "hip.pool")
    assert str(pool.result.type).endswith(f"x{pooled}>")
    [actual], [expected] = evaluate(function_of(module), [x]), on_onnxruntime(model, {"x": x})
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_floats_that_were_never_quantised_are_divided_exactly():
    """Every other pixel is near a half, where a reciprocal would round the other way."""
    x, stored = np.arange(256, dtype=U8), {"most": F32(255), "s": F32(6 / 255), "z": U8(2)}
    nodes = [
        node("Cast", "x", "f", to=1),
        node("Div", "f most", "u"),
        node("QuantizeLinear", "u s z"),
    ]
    model = model_of(nodes, {"x": x}, initializers=stored)
    np.testing.assert_array_equal(on_reference(model, {"x": x}), on_onnxruntime(model, {"x": x}))


def test_the_column_sums_of_large_weights_are_left_to_the_host():
    stored = {"w": np.ones((2048, 1024), I8), "z": I8(3)}
    module = imported(
        model_of([node("MatMulInteger", "x w z")], {"x": integers(I8, 2, 2048)}, "y", stored)
    )
    SplitRows().run(module)
    PackWeights().run(module)
    left = [op.name for op in compute_ops(module) if not is_weight(op.result)]
    assert left == ["rocfuse.quantized_matmul", "hip.add"]


def test_views_between_do_not_hide_the_bytes():
    x, views = (
        integers(U8, 4, 2, 100),
        [node("Flatten", "a", "rows"), node("Transpose", "b", "columns")],
    )
    model = qdq(node("MatMul", "rows columns"), x, integers(I8, 6, 200), 0, views)
    actual, names = simplified(model, x)
    assert "rocfuse.quantized_matmul" in names
    np.testing.assert_allclose(actual, on_onnxruntime(model, {"x": x})[0], atol=1e-4)


def test_filters_of_one_tap_may_be_stored_channels_last():
    x, views = integers(U8, 1, 200, 3, 3), [node("Transpose", "b", "filters", perm=[0, 3, 1, 2])]
    model = qdq(node("Conv", "a filters"), x, integers(I8, 6, 1, 1, 200), 0, views)
    actual, names = simplified(model, x)
    assert "rocfuse.quantized_conv" in names
    np.testing.assert_allclose(actual, on_onnxruntime(model, {"x": x})[0], atol=1e-4)


@pytest.mark.parametrize(("depth", "axis"), [(200, 0), (70_000, 1)], ids=["scales", "overflow"])
def test_a_sum_that_integers_cannot_do_stays_in_floats(depth, axis):
    x, w = np.full((2, depth), 127, I8), np.full((depth, 2), 255, U8)
    model = qdq(node("MatMul", "a b"), x, w, axis)
    actual, names = simplified(model, x)
    assert "hip.matmul" in names
    np.testing.assert_allclose(actual, on_onnxruntime(model, {"x": x})[0], rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("conv", {"ws": scales(4)}, "needs one scale, or 3 for axis 0"),
        ("conv", {"wz": np.zeros(2, I8)}, "needs one zero point, or 3 for axis 0"),
        ("conv", {"s": scales(4)}, "needs one scale for tensor<2x4x6x5xi8>"),
        ("conv", {"z": U8(1)}, "needs a zero point of i8, not ui8"),
        ("conv", {"b": np.zeros(4, np.int32)}, "needs a bias of 3 elements"),
        ("matmul", {"ws": scales(10, 1)}, "needs one scale and zero point for each column"),
        ("matmul", {"w": integers(np.int16, 10, 3), "wz": np.int16(0)}, "needs 8-bit integers"),
        ("gemm", {"b": np.zeros(3, F32)}, "needs a bias of i32"),
        ("add", {"t": scales(10)}, "needs one scale for its result"),
        ("add", {"u": U8(0)}, "needs a zero point of i8 for its result"),
    ],
)
def test_inconsistent_inputs_are_refused_by_the_name_of_the_node(name, changes, complaint):
    proto, x, others = linear_cases(I8)[name]
    proto.name = "culprit"
    stored = {"s": F32(1), "z": I8(0), "t": F32(1), "u": I8(0), **others, **changes}
    with pytest.raises(rocfuse.Error, match=complaint) as caught:
        imported(model_of([proto], {"x": x}, initializers=stored))
    assert "culprit" in str(caught.value)
