"""The ops that onnxruntime's optimiser makes of whole layers, against onnxruntime."""

import numpy as np
import pytest
from support.onnx_models import (
    assert_matches_onnxruntime,
    imported,
    model_of,
    node,
    normal,
    on_onnxruntime,
    on_reference,
    on_reference_with_symbols,
    op_names,
)

import rocfuse

pytestmark = pytest.mark.sweep

SLOTS = {
    "Attention": "x w bias mask past attention_bias past_length",
    "EmbedLayerNormalization": "ids segments words places kinds gamma beta mask positions",
    "FusedConv": "x w b z",
    "FusedGemm": "a b c",
    "GroupNorm": "x gamma beta",
}


def call(op_type, inputs, outputs="y", **attributes):
    names = " ".join(n if n in inputs else "_" for n in SLOTS[op_type].split()).rstrip("_ ")
    return [node(op_type, names, outputs, domain="com.microsoft", **attributes)]


PROJECTED = {"x": normal(2, 3, 6), "w": normal(6, 24) / 3, "bias": normal(24)}
PAST = {"past": normal(2, 2, 2, 4, 4)}


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ({}, {"scale": 0.3}),
        ({"mask": np.int32([3, 1])}, {}),
        ({"mask": np.int32([3, 2, 1, 0])}, {"mask_filter_value": -2.0}),
        (
            {"mask": np.int32([[1, 0, 1], [0, 1, 1]])},
            {"unidirectional": 1, "mask_filter_value": -2.0},
        ),
        ({"mask": np.int32([[1], [0]])}, {}),
        ({"mask": np.int32(normal(2, 3, 3) > -1), "attention_bias": normal(1, 2, 3, 3)}, {}),
        ({}, {"qkv_hidden_sizes": [4, 4, 16]}),
        (PAST | {"mask": np.int32([7, 5])}, {"unidirectional": 1}),
    ],
)
def test_attention(inputs, attributes):
    outputs = "y present" if "past" in inputs else "y"
    nodes = call("Attention", PROJECTED | inputs, outputs, num_heads=2, **attributes)
    assert_matches_onnxruntime(nodes, PROJECTED | inputs, outputs)
    assert "rocfuse.attention" in op_names(imported(model_of(nodes, PROJECTED | inputs, outputs)))


def test_attention_with_a_shared_buffer_is_as_with_a_growing_one():
    def model(inputs, **attributes):
        nodes = call("Attention", inputs, "y present", num_heads=2, unidirectional=1, **attributes)
        return model_of(nodes, inputs, "y present"), inputs

    spare = normal(2, 2, 2, 5, 4)
    buffer = {"past": np.concatenate([PAST["past"], spare], 3), "past_length": np.int32([4])}
    y, present = on_reference(*model(PROJECTED | buffer, past_present_share_buffer=1))
    wanted, grown = on_onnxruntime(*model(PROJECTED | PAST))
    np.testing.assert_allclose(y, wanted, atol=1e-5)
    np.testing.assert_allclose(present, np.concatenate([grown, spare[..., 3:, :]], 3), atol=1e-5)


EMBEDDED = {
    "ids": np.int32([[4, 0, 2], [1, 1, 3]]),
    **{"words": normal(5, 6), "places": normal(4, 6), "gamma": normal(6), "beta": -normal(6)},
}
SEGMENTS = {"segments": np.int32([[0, 1, 1], [0, 0, 1]]), "kinds": normal(2, 6)}


@pytest.mark.parametrize(
    "inputs",
    [
        {},
        SEGMENTS | {"mask": np.int32([[1, 1, 1], [1, 0, 0]])},
        {"positions": np.int32([[3, 0, 1]])},
        {"positions": np.int32([[3, 0, 1], [2, 2, 0]])},
    ],
)
def test_embedding_with_its_norm(inputs):
    nodes = call("EmbedLayerNormalization", EMBEDDED | inputs, "y lengths total", epsilon=0.1)
    assert_matches_onnxruntime(nodes, EMBEDDED | inputs, "y lengths total")


def test_an_optimised_encoder_runs_at_any_length():
    stored = EMBEDDED | {name: PROJECTED[name] for name in ("w", "bias")}
    nodes = [
        *call("EmbedLayerNormalization", EMBEDDED | {"mask": None}, "x lengths"),
        node("Attention", "x w bias lengths", domain="com.microsoft", num_heads=2),
    ]
    inputs = {"ids": stored.pop("ids"), "mask": np.int32([[1, 1, 1], [1, 0, 0]])}
    model = model_of(nodes, inputs, "y", stored)
    for info in model.graph.input:
        for dim, name in zip(info.type.tensor_type.shape.dim, ("batch", "length")):
            dim.dim_param = name
    [y], [wanted] = on_reference_with_symbols(model, inputs), on_onnxruntime(model, inputs)
    np.testing.assert_allclose(y, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, None) for name in ("Relu", "Tanh", "Sigmoid", None)),
        ("LeakyRelu", [0.2]),
        ("Clip", [-0.5, 2.0]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_convolution_with_a_sum_and_an_activation(activation, parameters):
    inputs = {"x": normal(1, 4, 5, 5), "w": normal(6, 2, 3, 3), "b": normal(6)}
    inputs |= {"z": normal(1, 6, 3, 3)}
    geometry = {"group": 2, "pads": [1] * 4, "strides": [2, 2]}
    nodes = call(
        "FusedConv", inputs, activation=activation, activation_params=parameters, **geometry
    )
    assert_matches_onnxruntime(nodes, inputs)


@pytest.mark.parametrize(
    ("activation", "names"),
    [
        *((name, "") for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")),
        *((name, "alpha") for name in ("LeakyRelu", "Elu", "ThresholdedRelu")),
        *((name, "alpha beta") for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")),
        ("Selu", "alpha gamma"),
    ],
)
def test_gemm_with_an_activation(activation, names):
    inputs = {"a": normal(3, 4), "b": normal(5, 4), "c": normal(5)}
    parameters = {f"activation_{name}": x for name, x in zip(names.split(), (0.3, 0.7))}
    nodes = call("FusedGemm", inputs, activation=activation, transB=1, beta=0.5, **parameters)
    assert_matches_onnxruntime(nodes, inputs)


@pytest.mark.parametrize(("channels_last", "activation"), [(0, 1), (1, 0)])
def test_group_norm_is_as_onnxs_own(channels_last, activation):
    """onnxruntime has this op only on GPUs."""
    inputs = {"x": normal(2, 6, 3, 4), "gamma": normal(6), "beta": -normal(6)}
    plain = node("GroupNormalization", "x gamma beta", num_groups=3, epsilon=0.1)
    [wanted] = on_onnxruntime(model_of([plain], inputs), inputs)
    wanted = wanted / (1 + np.exp(-wanted)) if activation else wanted
    order = (0, 2, 3, 1) if channels_last else (0, 1, 2, 3)
    inputs["x"] = inputs["x"].transpose(order)
    settings = {
        "groups": 3,
        "epsilon": 0.1,
        "channels_last": channels_last,
        "activation": activation,
    }
    [y] = on_reference(model_of(call("GroupNorm", inputs, **settings), inputs), inputs)
    np.testing.assert_allclose(y, wanted.transpose(order), atol=1e-5)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "named"),
    [
        ("Attention", PROJECTED, {"num_heads": 2, "do_rotary": 1}, "do_rotary = 1"),
        ("Attention", PROJECTED, {"num_heads": 2, "qkv_hidden_sizes": [8, 8]}, "cannot split"),
        (
            "FusedGemm",
            {"a": normal(3, 3), "b": normal(3, 3)},
            {"activation": "Elu"},
            "'activation_",
        ),
        ("FusedGemm", {"a": normal(3, 3), "b": normal(3, 3)}, {"activation": "Exp"}, "'Exp'"),
        (
            "FusedConv",
            {"x": normal(1, 1, 3), "w": normal(1, 1, 3)},
            {"activation": "Clip"},
            "2 val",
        ),
    ],
)
def test_other_forms_are_refused_by_name(op_type, inputs, attributes, named):
    with pytest.raises(rocfuse.Error, match=named):
        imported(model_of(call(op_type, inputs, **attributes), inputs))
