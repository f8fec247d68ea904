"""Where the standard is silent or loose, a node means what it means to onnxruntime."""

import copy

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, helper
from support.onnx_models import (
    assert_matches_onnxruntime,
    model_of,
    node,
    normal,
    on_onnxruntime,
    on_reference,
    on_reference_with_symbols,
    on_simulator,
)

import rocfuse

NONE, INF = np.int64([]), np.inf
MICROSOFT = {"domain": "com.microsoft"}
ROW, IMAGE, TOKENS = normal(1, 1, 12), normal(2, 2, 4, 5), normal(2, 3, 4)
HALVES = {"kernel_shape": [2], "strides": [2]}
LONG = {"kernel_shape": [3, 6], "strides": [2, 2]}
SPARSE = {"kernel_shape": [1], "strides": [6]}


def case(op_type, x, *stored, opset=21, outputs="y", **attributes):
    """The first input is fed, and the others are initializers or None."""
    names = ["_" if given is None else f"i{n}" for n, given in enumerate(stored)]
    empty = [name for name, value in attributes.items() if value == []]
    others = {name: value for name, value in attributes.items() if name not in empty}
    one_node = node(op_type, " ".join(["x", *names]), outputs, **others)
    one_node.attribute.extend(
        helper.make_attribute(name, [], attr_type=AttributeProto.INTS) for name in empty
    )
    initializers = {name: given for name, given in zip(names, stored) if given is not None}
    options = {"outputs": outputs, "opset": opset, "initializers": initializers}
    return pytest.param(one_node, x, options, id=f"{op_type}-{opset}")


def scales(*factors):
    return None, np.float32([1, 1, *factors])


def statistics(*shape):
    return [abs(normal(4, *shape))[n] for n in range(4)]


@pytest.mark.parametrize(
    ("one_node", "x", "options"),
    [
        case("Squeeze", normal(3, 1), NONE),
        case("Squeeze", normal(3, 1), opset=11, axes=[]),
        case("Slice", normal(5), [3], [2**63 - 1], [0], [-1]),
        case("Trilu", normal(3, 3), 2**63 - 1),
        case("Trilu", normal(3, 3), upper=0, **MICROSOFT),
        case("Clip", np.float32([-INF, 1, INF]), np.float32(0)),
        case("Clip", np.float16([-INF, 1, INF])),
        case("Relu", normal(3), __note=1),
        case("ThresholdedRelu", normal(5), opset=9, alpha=0.1),
        case("ReduceMean", normal(2, 0), [1]),
        case("ReduceLogSum", np.int32([2**30] * 3)),
        case("OneHot", np.int64([-1, 0, 3]), 3, np.float32([2, 5]), opset=9),
        case("Compress", normal(2), [True, False, True]),
        case("Hardmax", normal(3, 0)),
        case("BatchNormalization", TOKENS, *statistics(3, 4), opset=7, spatial=0),
        case("BatchNormalization", TOKENS, *statistics(3), opset=9, outputs="y a b c d"),
        case("LayerNormalization", TOKENS, normal(4), normal(0)),
        case("SimplifiedLayerNormalization", TOKENS, normal(4), outputs="y a"),
        case("SkipLayerNormalization", TOKENS, TOKENS, normal(4), outputs="y a b c", **MICROSOFT),
        case(
            "SkipSimplifiedLayerNormalization",
            TOKENS,
            TOKENS,
            normal(4),
            outputs="y a b c",
            **MICROSOFT,
        ),
        case("MeanVarianceNormalization", IMAGE + 30),
        case("MeanVarianceNormalization", normal(2, 3)),
        case("MeanVarianceNormalization", IMAGE, opset=8),
        case("MeanVarianceNormalization", IMAGE, opset=8, across_channels=1, normalize_variance=0),
        case("AveragePool", np.float32([[[2, 4, 8]]]), ceil_mode=1, count_include_pad=1, **HALVES),
        case("AveragePool", IMAGE, count_include_pad=1, **LONG),
        case("AveragePool", IMAGE, count_include_pad=1, opset=18, **LONG),
        case("AveragePool", ROW, auto_pad="SAME_UPPER", **SPARSE),
        case("MaxPool", IMAGE, outputs="y at", **LONG),
        case("MaxPool", IMAGE, kernel_shape=[5, 2]),
        case("MaxPool", ROW, auto_pad="SAME_LOWER", outputs="y at", **SPARSE),
        case(
            "MaxPool", normal(1, 2, 3, 4, 5), outputs="y at", kernel_shape=[2] * 3, storage_order=1
        ),
        case("Conv", ROW, normal(1, 1, 1), auto_pad="SAME_UPPER", **SPARSE),
        case("Conv", ROW, normal(1, 1, 1), auto_pad="SAME_LOWER", **SPARSE),
        case("Conv", ROW, normal(1, 1, 2), auto_pad=""),
        case("ConvTranspose", ROW, normal(1, 1, 1), auto_pad="SAME_UPPER", **SPARSE),
        case("Resize", IMAGE[:0], *scales(2, 2)),
        case("Resize", IMAGE, *scales(1.1, 1.1), mode="linear"),
        case("Resize", IMAGE, *scales(2, 2), coordinate_transformation_mode="tf_crop_and_resize"),
        case(
            "Resize",
            IMAGE,
            *scales(1, 2),
            mode="linear",
            coordinate_transformation_mode="tf_half_pixel_for_nn",
        ),
        case("Resize", np.int8(IMAGE * 30), *scales(2, 0.5), mode="linear"),
        case("Resize", np.int32(IMAGE * 30), *scales(2, 4), mode="linear"),
        case("GridSample", IMAGE[:0], normal(0, 2, 2, 2)),
        case("GridSample", IMAGE, normal(2, 2, 2, 2), **MICROSOFT),
    ],
)
def test_a_node(one_node, x, options):
    assert_matches_onnxruntime([one_node], {"x": x}, **options)


@pytest.mark.parametrize(
    ("one_node", "x", "options"),
    [
        case("ReduceMean", IMAGE[:, :, :0], [2, 3]),
        case("ReduceMean", IMAGE, [2, 3]),
        case("AveragePool", IMAGE, auto_pad="SAME_UPPER", kernel_shape=[3, 3], strides=[2, 2]),
        case(
            "MaxPool",
            IMAGE,
            outputs="y at",
            auto_pad="SAME_LOWER",
            kernel_shape=[3, 2],
            strides=[2, 2],
        ),
        case("Conv", IMAGE, normal(1, 2, 1, 1), auto_pad="SAME_UPPER", strides=[4, 5]),
        case(
            "ConvTranspose",
            IMAGE,
            normal(2, 1, 3, 3),
            normal(1),
            strides=[2, 2],
            output_shape=[6, 12],
        ),
        case("GridSample", IMAGE, normal(2, 2, 3, 2) * 2, padding_mode="reflection"),
        case(
            "GridSample",
            IMAGE[..., :1],
            normal(2, 2, 3, 2),
            padding_mode="reflection",
            align_corners=1,
        ),
        case("Resize", np.uint8(abs(IMAGE) * 30), *scales(2, 2), mode="linear"),
    ],
)
def test_a_node_over_an_open_image(one_node, x, options):
    def with_symbols(model, inputs):
        opened = copy.deepcopy(model)
        *_, height, width = opened.graph.input[0].type.tensor_type.shape.dim
        height.dim_param, width.dim_param = "height", "width"
        return on_reference_with_symbols(opened, inputs)

    assert_matches_onnxruntime([one_node], {"x": x}, run=with_symbols, **options)


def test_the_places_of_maxima_on_the_simulator():
    geometry = {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1], "dilations": [2, 1], "ceil_mode": 1}
    pool = node("MaxPool", "x", "y at", strides=[2, 2], **geometry)
    assert_matches_onnxruntime([pool], {"x": IMAGE.round()}, "y at", run=on_simulator)


@pytest.mark.parametrize("options", [{}, {"antialias": 1}])
def test_resized_integers_are_within_one_and_a_flat_image_stays_flat(options):
    x = np.uint8([np.full((5, 7), 201), normal(5, 7) * 20 + 100])[None]
    resize = node("Resize", "x _ s", mode="linear", **options)
    model = model_of([resize], {"x": x}, initializers={"s": scales(3, 0.6)[1]})
    [y], [expected] = on_reference(model, {"x": x}), on_onnxruntime(model, {"x": x})
    assert (y[0, 0] == 201).all()
    np.testing.assert_allclose(y.astype(int), expected, atol=1)


def test_unbind_as_pytorch_exports_it():
    nodes = [node("SplitToSequence", "x one", "rows", keepdims=0), node("SequenceAt", "rows one")]
    assert_matches_onnxruntime(nodes, {"x": normal(2, 3)}, initializers={"one": 1})


def test_the_places_in_a_scalar_have_one_coordinate():
    assert_matches_onnxruntime([node("NonZero", "one")], {}, initializers={"one": 1})


def test_inputs_that_decide_no_shape_may_come_at_run_time():
    nodes = [
        node("CumSum", "x at", reverse=1),
        node("SequenceConstruct", "x y x", "items"),
        node("SequenceAt", "items at", "z"),
        node("Dropout", "x ratio trains", "kept"),
    ]
    inputs = {"x": TOKENS, "at": np.array(-2), "trains": np.array(True)}
    assert_matches_onnxruntime(nodes, inputs, "y z kept", initializers={"ratio": np.float32(0)})


def test_flat_data_is_normalised_to_zero():
    """The standard's formula gives that, and onnxruntime, which leaves out its epsilon, NaN."""
    inputs = {"x": np.ones((2, 3, 3, 7), np.float32) * np.float32([0.1, 7.7, -1e4])[:, None, None]}
    [y] = on_simulator(model_of([node("MeanVarianceNormalization", "x")], inputs), inputs)
    assert not y.any()


def test_bit_casts_at_run_time():
    pairs = (
        "float32 uint32",
        "int64 float64",
        "float16 bfloat16",
        "bfloat16 int16",
        "uint16 float16",
    )
    nodes, inputs, expected = [], {}, []
    for number, (source, target) in enumerate(map(str.split, pairs)):
        inputs[f"x{number}"] = x = np.float32([0, 1, 3, 300, 31744]).astype(source)
        code = helper.np_dtype_to_tensor_dtype(np.dtype(target))
        nodes.append(node("BitCast", f"x{number}", f"y{number}", to=code))
        expected.append((np.dtype(target), x.tobytes()))
    model = model_of(nodes, inputs, " ".join(x.output[0] for x in nodes), opset=26)
    for run in (on_reference, on_simulator):
        assert [(y.dtype, y.tobytes()) for y in run(model, inputs)] == expected


@pytest.mark.parametrize("to", [TensorProto.FLOAT16, TensorProto.BFLOAT16])
def test_a_bit_cast_keeps_the_bits_of_a_nan(to):
    inputs = {"x": np.int16([0x7C01, 0x7F81, 0x7FFF, -1, -127, 1])}
    [y] = on_simulator(model_of([node("BitCast", "x", to=to)], inputs, opset=26), inputs)
    assert y.tobytes() == inputs["x"].tobytes()


def test_narrowing_leaves_a_bit_cast_its_f32():
    inputs = {"x": normal(5)}
    nodes = [node("Neg", "x", "n"), node("BitCast", "n", to=TensorProto.INT32)]
    program = rocfuse.compile(model_of(nodes, inputs, opset=26), dtype="f16")
    assert program.run(inputs, device="sim")[0].tobytes() == (-inputs["x"]).tobytes()
