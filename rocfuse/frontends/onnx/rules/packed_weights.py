"""ONNX Runtime's ops on weights that are quantised in blocks."""

from rocfuse.dialects.ops.packed import BIAS, GROUPS, MATMUL, ZEROS
from rocfuse.dialects.ops.rules import require, require_equal
from rocfuse.frontends.onnx.node import Node, Rule, Rules
from rocfuse.frontends.onnx.rules.contractions import matmul, swap_last
from rocfuse.frontends.vocabulary import packed_weights
from rocfuse.frontends.vocabulary.operations import expand, in_bytes
from rocfuse.frontends.vocabulary.tensors import Tensor, apply
from rocfuse.types.datatypes import DType

_REQUIRED = 0
"""The default of an attribute that has none. No op accepts it."""


def _matmul_nbits(node: Node) -> Tensor:
    a, sizes = node.x, {name: node[name] for name in ("K", "N", "bits", "block_size")}
    if node.input(1).size == 0:  # this stands for a projection that is left out
        require_equal(a.shape[-1:], [node["K"]], f"has K = {node['K']}, but its input is {a.type}")
        return expand(node.optional(BIAS) or a.like(0), (*a.shape[:-1], node["N"]))
    optional = map(node.optional, (ZEROS, GROUPS, BIAS))
    return apply(MATMUL, a, node.input(1), node.input(2), *optional, **sizes)


def _matmul_bnb4(node: Node) -> Tensor:
    shape, size, kind = (node["N"], node["K"]), node["block_size"], node["quant_type"]
    weights = packed_weights.dequantize_bnb4(node.input(1), node.input(2), shape, size, kind)
    return matmul(node.x, swap_last(weights) if node["transB"] else weights)


def _gather(node: Node) -> Tensor:
    data, scales, given, bits = node.x, node.input(2), node.optional(3), node["bits"]
    if given is not None:
        require(given.dtype is data.dtype, f"needs zero points of {data.dtype}, not {given.dtype}")
    zeros: Tensor | int
    if data.dtype.is_sub_byte:
        data, zeros = in_bytes(data), 0 if given is None else in_bytes(given)
    else:
        require(data.dtype is DType.UI8, f"does not take {data.dtype}")
        data = packed_weights.unpack_rows(data, bits)
        zeros = 1 << bits - 1 if given is None else packed_weights.unpack_zeros(given, bits, scales)
    places = node["gather_axis"], node["quantize_axis"], node["block_size"]
    return packed_weights.gather_blocks(data, node.input(1), scales, zeros, *places)


_SIZES = dict.fromkeys(("K", "N", "block_size"), _REQUIRED)

RULES: Rules = {
    "com.microsoft.MatMulNBits": Rule(
        _matmul_nbits,
        {"weight_prepacked": (0,)},
        {**_SIZES, "bits": 4, "accuracy_level": 0, "weight_prepacked": 0},
    ),
    "com.microsoft.MatMulBnb4": Rule(
        _matmul_bnb4, defaults={**_SIZES, "quant_type": -1, "transB": 1, "training_mode": 0}
    ),
    "com.microsoft.GatherBlockQuantized": Rule(
        _gather, defaults={"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1}
    ),
}
