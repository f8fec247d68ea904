"""ONNX Runtime's other quantised ops, each as its float op between dequantising and quantising."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rocfuse.dialects.ops.recurrences import DIRECTIONS
from rocfuse.dialects.ops.rules import require, require_equal
from rocfuse.dialects.ops.windows import AVERAGE
from rocfuse.frontends.onnx.node import Node, Rule, Rules
from rocfuse.frontends.onnx.rules import pools, recurrences
from rocfuse.frontends.onnx.rules.quantization import zero_point
from rocfuse.frontends.onnx.rules.quantized_products import operand
from rocfuse.frontends.onnx.rules.windows import (
    AUTO_PADS,
    WINDOW_DEFAULTS,
    channels_last,
    channels_second,
)
from rocfuse.frontends.vocabulary import integer_products, microsoft_attention
from rocfuse.frontends.vocabulary.operations import (
    axis_of,
    cast,
    concat,
    expand,
    gather,
    narrow,
    reduce,
    reshape,
    transpose,
    where,
)
from rocfuse.frontends.vocabulary.quantization import (
    Quantized,
    per_tensor,
    quantize,
    quantize_dynamically,
)
from rocfuse.frontends.vocabulary.reductions import softmax
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant
from rocfuse.types.datatypes import BYTES, DType


def _real(node: Node, number: int, scale: int | None = None, zero: int | None = None) -> Tensor:
    """An input's scale and zero point follow it, unless they are numbered."""
    x = node.input(number)
    require(x.dtype in BYTES, f"needs 8-bit integers for input {number}, not {x.dtype}")
    return operand(node, x, scale or number + 1, zero or number + 2, None).real()


def _result(node: Node, y: Tensor, scale: int, like: int = 0) -> Tensor:
    """Quantise `y` to the type of input `like`. Its zero point is the input after its scale."""
    dtype, zero = node.input(like).dtype, node.optional(scale + 1)
    require(zero is None or zero.dtype is dtype, f"needs a zero point of {dtype} for its result")
    factor = cast(per_tensor(node.input(scale), "scale for its result"), DType.F32)
    return quantize(y, factor, zero and per_tensor(zero, "zero point for its result"), dtype)


def _unary(function: Callable[[Node, Tensor], Tensor], **defaults: Any) -> Rule:
    def convert(node: Node) -> Tensor:
        node = channels_second(node)
        return channels_last(node, _result(node, function(node, _real(node, 0)), 3))

    return Rule(convert, AUTO_PADS, defaults)


def _binary(name: str) -> Rule:
    return Rule(
        lambda node: _result(node, apply(name, _real(node, 0), _real(node, 3)), 6), defaults={}
    )


def _softmax(node: Node, x: Tensor) -> Tensor:
    axis = axis_of(x, node["axis"])
    if node["opset"] >= 13:
        return softmax(x, axis)
    rows = reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))
    return reshape(softmax(rows, 1), x.shape)


def _mean(node: Node, x: Tensor) -> Tensor:
    return reduce("mean", x, node["axes"] or range(x.rank), bool(node["keepdims"]))


def _average_pool(node: Node, x: Tensor) -> Tensor:
    return pools.pool(AVERAGE, replace(node, inputs=[x]))[0]


def _where(node: Node) -> Tensor:
    return _result(node, where(node.x, _real(node, 1), _real(node, 4)), 7, like=1)


def _concat(node: Node) -> Tensor:
    count = len(node.inputs)
    require(count >= 5 and count % 3 == 2, "needs a scale and a zero point for each of its inputs")
    parts = [_result(node, _real(node, n), 0, like=2) for n in range(2, count, 3)]
    return concat(parts, node["axis"])


def _lstm_weights(node: Node, number: int, scale: int) -> Tensor:
    """From [directions, depth, gates], with a scale for each direction or gate, to ONNX's order."""
    w, directions = node.input(number), DIRECTIONS[node["direction"]]
    require(w.rank == 3, f"needs weights of rank 3, not {w.type}")
    require_equal(w.shape[:1], [directions], f"needs weights for {directions} direction(s)")
    _, depth, gates = w.shape

    def per_row(factor: Tensor) -> Tensor:
        wanted = (directions, gates)[: max(factor.rank, 1)]
        complaint = f"needs a scale and zero point for each direction or gate, not {factor.type}"
        require_equal(factor.shape, wanted, complaint)
        each = expand(reshape(factor, (directions, factor.size // directions)), (directions, gates))
        return reshape(each, (directions * gates, 1))

    rows, zero = (
        reshape(transpose(w, (0, 2, 1)), (directions * gates, depth)),
        zero_point(node, scale + 1),
    )
    real = Quantized(rows, per_row(node.input(scale)), zero and per_row(zero)).real()
    return reshape(real, (directions, gates, depth))


def _lstm(node: Node) -> list[Tensor]:
    """The input is quantised and projected in integers. The state stays in floats."""
    x = quantize_dynamically(node.x).real()
    weights = _lstm_weights(node, 1, 8), _lstm_weights(node, 2, 10)
    given = {
        name: value for name, value in node.attributes.items() if value or name != "hidden_size"
    }
    return recurrences.lstm(
        replace(node, inputs=[x, *weights, *node.inputs[3:8]], attributes=given)
    )


def _attention(node: Node) -> list[Tensor]:
    x, w, bias = (
        operand(node, node.x, 3, 6, None),
        operand(node, node.input(1), 4, 7, -1),
        node.input(2),
    )
    is_whole = node.x.rank == 3 and bias.shape == w.values.shape[1:] and bias.size % 3 == 0
    require(is_whole, f"cannot project {node.x.type} by {w.values.type} with a bias of {bias.type}")
    projected = cast(integer_products.matmul(x, w).real() + cast(bias, DType.F32), bias.dtype)
    inputs = {
        name: node.input(n) for name, n in (("key_padding_mask", 5), ("past", 8)) if node.has(n)
    }
    return microsoft_attention.self_attention(projected, inputs, node.attributes)


def _embed_layer_norm(node: Node) -> list[Tensor]:
    """Inputs 2 to 6 are tables and the norm's parameters, 8 on their scales, 13 on zero points."""

    def real(number: int, rows: Callable[[Tensor], Tensor] = lambda table: table) -> Tensor:
        return operand(node, rows(node.input(number)), number + 6, number + 11, None).real()

    require(node.x.rank == 2, f"needs token ids of rank 2, not {node.x.type}")
    batch, length = node.x.shape
    total = real(2, lambda table: gather(table, node.x, 0, "unsigned"))
    total += real(3, lambda table: narrow(table, 0, 0, length))
    if node.has(1):
        total += real(4, lambda table: gather(table, node.input(1), 0, "unsigned"))
    y = apply("hip.layer_norm", total, real(5), real(6), epsilon=node["epsilon"])
    mask = node.optional(7) or expand(constant(0, DType.I32), (batch, 1))
    return [y, reduce("sum", cast(mask.equals(1), DType.I32), [1], keep=False)]


# fmt: off
_MICROSOFT = {
    "QLinearAdd": _binary("hip.add"),
    "QLinearMul": _binary("hip.mul"),
    "QLinearSigmoid": _unary(lambda _, x: apply("hip.sigmoid", x)),
    "QLinearLeakyRelu": _unary(
        lambda node, x: apply("hip.leaky_relu", x, alpha=node["alpha"]), alpha=0.01
    ),
    "QLinearSoftmax": _unary(_softmax, axis=-1, opset=13),
    "QLinearReduceMean": _unary(_mean, axes=[], keepdims=1),
    "QLinearGlobalAveragePool": _unary(
        lambda _, x: apply("hip.global_pool", x, mode=AVERAGE), channels_last=0
    ),
    "QLinearAveragePool": _unary(
        _average_pool, **WINDOW_DEFAULTS, ceil_mode=0, count_include_pad=0
    ),
    "QLinearWhere": Rule(_where, defaults={}),
    "QLinearConcat": Rule(_concat, defaults={"axis": 0}),
    "DynamicQuantizeLSTM": Rule(
        _lstm,
        {"direction": tuple(DIRECTIONS)},
        {"direction": "forward", "hidden_size": 0, "input_forget": 0, "clip": math.inf,
         "activations": [], "activation_alpha": [], "activation_beta": []},
    ),
    "QAttention": Rule(
        _attention,
        {"do_rotary": (0,), "past_present_share_buffer": (0,)},
        {"num_heads": 0, "scale": 0.0, "mask_filter_value": -1e4, "unidirectional": 0,
         "do_rotary": 0, "past_present_share_buffer": 0},
    ),
    "QEmbedLayerNormalization": Rule(_embed_layer_norm, defaults={"epsilon": 1e-12}),
}
# fmt: on

RULES: Rules = {f"com.microsoft.{op_type}": rule for op_type, rule in _MICROSOFT.items()}
