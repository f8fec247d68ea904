"""A product by weights that were dequantised in blocks, as a product by packed weights.

ONNX packs a tensor in row-major order, whichever way its blocks run. So the weights are packed
again, along their blocks, when they are loaded.
"""

from dataclasses import dataclass, fields, replace

from rocfuse.dialects.ops.packed import AT_LOAD, MATMUL, UNPACK, WEIGHT_TYPES, is_block_size
from rocfuse.frontends.vocabulary.operations import cast, expand, in_bytes, transpose
from rocfuse.frontends.vocabulary.packed_weights import blocks_of, pack_rows
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant
from rocfuse.types.datatypes import BYTES, SUB_BYTES, DType


@dataclass(frozen=True)
class Blocks:
    """The inputs and attributes of a `DequantizeLinear`."""

    values: Tensor
    scales: Tensor
    zeros: Tensor | None
    axis: int
    size: int

    @property
    def can_be_repacked(self) -> bool:
        x, scales = self.values, self.scales
        return (
            x.rank == 2
            and x.dtype in BYTES | SUB_BYTES
            and scales.dtype in WEIGHT_TYPES
            and is_block_size(self.size)
            and all(y is None or _is_stored(y) for y in (x, scales, self.zeros))
            and scales.shape == blocks_of(x.shape, self.axis % 2, self.size)
            and (self.zeros is None or self.zeros.type == replace(scales.type, dtype=x.dtype))
        )


@dataclass(eq=False, repr=False, kw_only=True)
class _Dequantized(Tensor):
    blocks: Blocks


def remembering(x: Tensor, blocks: Blocks) -> Tensor:
    """`x`, which `blocks` stand for, in a form that `packed_matmul` recognises."""
    if x.step is None or x.dtype is not blocks.scales.dtype or not blocks.can_be_repacked:
        return x
    return _Dequantized(**{key.name: getattr(x, key.name) for key in fields(Tensor)}, blocks=blocks)


def packed_matmul(a: Tensor, b: Tensor) -> Tensor | None:
    """`a @ b`, if the blocks of `b` run along the sum."""
    is_transposed = b.step is not None and b.step.name == "hip.transpose"
    source = b.operands[0] if is_transposed else b
    if not isinstance(source, _Dequantized) or source.blocks.axis % 2 != is_transposed:
        return None
    if a.dtype is not b.dtype or a.shape[-1:] != b.shape[:1]:
        return None
    blocks, order = source.blocks, (0, 1) if is_transposed else (1, 0)
    dtype, scales = blocks.values.dtype, transpose(blocks.scales, order)
    weights = pack_rows(transpose(_codes(blocks.values), order), dtype.bits, blocks.size)
    zeros = None
    if blocks.zeros is not None:
        zeros = pack_rows(transpose(_codes(blocks.zeros), order), dtype.bits, 8 // dtype.bits)
    elif dtype.is_unsigned:
        zeros = expand(constant(0, DType.UI8), blocks_of(scales.shape, 1, 8 // dtype.bits))
    k, n = b.shape
    return apply(
        MATMUL, a, weights, scales, zeros, K=k, N=n, bits=dtype.bits, block_size=blocks.size
    )


def _is_stored(x: Tensor) -> bool:
    x = in_bytes(x)
    x = x.operands[0] if x.step is not None and x.step.name == UNPACK else x
    return x.size != 0 and (x.weights is not None or x.known is not None)


def _codes(x: Tensor) -> Tensor:
    """Unsigned bytes. Signed integers are raised by the zero point that is then the default."""
    codes = in_bytes(x)
    if codes.step is not None:
        attributes = {**codes.step.attributes, AT_LOAD: True}
        codes = apply(UNPACK, *codes.operands, result=codes.type, **attributes)
    codes = cast(codes, DType.UI8)
    return codes + (1 << x.dtype.bits - 1) if x.dtype.is_signed else codes
