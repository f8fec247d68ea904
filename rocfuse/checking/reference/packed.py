"""Ops on weights that are packed several to a byte."""

import numpy as np

from rocfuse.checking.reference.ball import Ball
from rocfuse.checking.reference.rounding import ulp
from rocfuse.checking.reference.rule import ReferenceNode, ReferenceRule
from rocfuse.types.datatypes import Array


def _fields(packed: Array, bits: int) -> Array:
    """Unpack the last axis, lowest bits first."""
    digits = np.unpackbits(packed.view(np.uint8)[..., None], axis=-1, bitorder="little")
    return np.asarray(digits.reshape(*packed.shape[:-1], -1, bits) @ (1 << np.arange(bits)))


def _matmul(
    node: ReferenceNode,
    a: Ball,
    b: Array,
    scales: Ball,
    zeros: Ball | Array | None,
    groups: Array | None,
    bias: Ball | None,
) -> Ball:
    n, k, bits = node["N"], node["K"], node["bits"]
    scales = scales.reshape((n, -1))
    blocks = np.arange(k) // node["block_size"] if groups is None else groups[:k]
    blocks = np.clip(np.where(blocks < 0, blocks + scales.shape[1], blocks), 0, scales.shape[1] - 1)
    codes = _fields(b.reshape(n, -1), bits)[:, :k].astype(np.float64)
    if isinstance(zeros, Ball):
        centred = -zeros.reshape((n, -1)).moved(lambda x: x[:, blocks]) + codes
    else:
        codes -= 1 << bits - 1 if zeros is None else _fields(zeros.reshape(n, -1), bits)[:, blocks]
        centred = Ball(codes, np.zeros_like(codes), node.precision)
    weights = centred * scales.moved(lambda x: x[:, blocks])
    # A kernel may round each weight to the activations' type, or scale whole sums.
    rounding = np.where(np.isfinite(weights.value), ulp(weights.value, node.result.dtype) / 2, 0)
    weights = Ball(weights.value, weights.error + rounding, node.precision)
    y = node.product(a, weights, lambda x, w: np.asarray(x @ w.T), k)
    return y if bias is None else y + bias


def _unpack(node: ReferenceNode, packed: Array) -> Array:
    bits, result = node["bits"], node.result
    codes = _fields(packed.reshape(-1), bits)[: result.size].reshape(result.shape)
    return codes - (codes >> bits - 1 << bits) if result.dtype.is_signed else codes


RULES = {
    "hip.matmul_nbits": ReferenceRule(_matmul),
    "rocfuse.unpack": ReferenceRule(_unpack),
    "rocfuse.sub_byte_cast": ReferenceRule(lambda node, x: x.astype(node.result.dtype.numpy)),
}
