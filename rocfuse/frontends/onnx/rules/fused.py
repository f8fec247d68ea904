"""ONNX Runtime's ops that each stand for a whole layer, as its optimiser writes them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rocfuse.dialects.ops.rules import require, require_equal
from rocfuse.frontends.onnx.node import Node, Rule, Rules, as_tensor, in_f32
from rocfuse.frontends.onnx.rules import contractions, pointwise, windows
from rocfuse.frontends.vocabulary import microsoft_attention
from rocfuse.frontends.vocabulary.operations import cast, expand, gather, narrow, reduce, widened
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant
from rocfuse.types.datatypes import DType

# fmt: off
_ACTIVATIONS: Mapping[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ScaledTanh", "ParametricSoftplus"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
"""The parameters of each, in order."""
# fmt: on
_ACTIVATION_RULES: Rules = {
    **pointwise.RULES,
    "ScaledTanh": in_f32(lambda node: apply("hip.tanh", node.x * node["beta"]) * node["alpha"]),
    "ParametricSoftplus": in_f32(
        lambda node: apply("hip.softplus", node.x * node["beta"]) * node["alpha"]
    ),
}


def _activated(node: Node, y: Tensor, parameters: Mapping[str, Any]) -> Tensor:
    if not node["activation"]:
        return y
    rule = _ACTIVATION_RULES[node["activation"]]
    convert: Any = rule.convert if isinstance(rule, Rule) else rule
    return as_tensor(convert(replace(node, inputs=[y], attributes=parameters)))


def _fused_conv(node: Node) -> Tensor:
    names, given = _ACTIVATIONS.get(node["activation"], ()), node["activation_params"]
    require(len(given) == len(names), f"needs {len(names)} values in 'activation_params'")
    y = windows.conv(node)
    if node.has(3):
        require_equal(y.shape, node.input(3).shape, f"cannot add {node.input(3).type} to {y.type}")
        y += node.input(3)
    return _activated(node, y, dict(zip(names, given)))


def _fused_gemm(node: Node) -> Tensor:
    own = {name: node[name] for name in ("alpha", "beta", "transA", "transB")}
    names = _ACTIVATIONS.get(node["activation"], ())
    parameters = {name: node[f"activation_{name}"] for name in names}
    for name, value in parameters.items():
        require(not math.isnan(value), f"needs the attribute 'activation_{name}'")
    return _activated(node, contractions.gemm(replace(node, attributes=own)), parameters)


def _attention(node: Node) -> list[Tensor]:
    require(node.x.rank == 3, f"needs an input of rank 3, not {node.x.type}")
    projected = contractions.matmul(node.x, node.input(1))
    if node.has(2):
        require_equal(projected.shape[2:], node.input(2).shape, "has a bias of the wrong size")
        projected += node.input(2)
    numbers = {"key_padding_mask": 3, "past": 4, "attention_bias": 5}
    inputs = {name: node.input(n) for name, n in numbers.items() if node.has(n)}
    if node["past_present_share_buffer"]:
        inputs |= {"past": node.input(4), "past_length": node.input(6)}
    return microsoft_attention.self_attention(projected, inputs, node.attributes)


def _embed_layer_norm(node: Node) -> list[Tensor]:
    require(node.x.rank == 2, f"needs token ids of rank 2, not {node.x.type}")
    require(node.has(1) == node.has(4), "needs both segment ids and their table, or neither")
    (batch, length), words, places = node.x.shape, node.input(2), node.input(3)
    parts = [gather(words, node.x, 0, "unsigned")]
    if node.has(8):
        parts.append(gather(places, node.input(8), 0, "unsigned"))
    else:
        require(length <= sum(places.shape[:1]), "has more tokens than positions")
        parts.append(narrow(places, 0, 0, length))
    if node.has(1):
        parts.append(gather(node.input(4), node.input(1), 0, "unsigned"))
    total = cast(sum(map(widened, parts[1:]), widened(parts[0])), words.dtype)
    y = apply("hip.layer_norm", total, node.input(5), node.input(6), epsilon=node["epsilon"])
    mask = node.optional(7) or expand(constant(0, DType.I32), (batch, 1))
    return [y, reduce("sum", cast(mask.equals(1), DType.I32), [1], keep=False), total]


# fmt: off
_MICROSOFT = {
    "Attention": Rule(
        _attention,
        {"do_rotary": (0,)},
        {"num_heads": 0, "scale": 0.0, "mask_filter_value": -1e4, "unidirectional": 0,
         "qkv_hidden_sizes": [], "past_present_share_buffer": 0, "do_rotary": 0,
         "rotary_embedding_dim": 0},
    ),
    # `mask_index_type` only tells shape inference whether the second output is there.
    "EmbedLayerNormalization": Rule(
        _embed_layer_norm, {"mask_index_type": (0, 1)}, {"epsilon": 1e-12, "mask_index_type": 1}
    ),
    "FusedConv": Rule(
        _fused_conv,
        {**windows.AUTO_PADS, "activation": ("", *_ACTIVATIONS)},
        {"auto_pad": "NOTSET", "kernel_shape": [], "strides": [], "pads": [], "dilations": [],
         "group": 1, "activation": "", "activation_params": []},
    ),
    "FusedGemm": Rule(
        _fused_gemm,
        {"activation": ("", *_ACTIVATIONS.keys() - {"Clip"})},
        {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0, "activation": "",
         "activation_alpha": math.nan, "activation_beta": math.nan, "activation_gamma": math.nan},
    ),
    "GroupNorm": Rule(
        lambda node: apply("hip.group_norm", *node.tensors(), **node.attributes),
        {"channels_last": (0, 1)},
        {"groups": 0, "activation": 0, "channels_last": 1, "epsilon": 1e-5},
    ),
}
# fmt: on

RULES: Rules = {f"com.microsoft.{op_type}": rule for op_type, rule in _MICROSOFT.items()}
