"""Reads hip-ep's ops that unpack weights. `hip.matmul_nbits` has a row of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

from rocfuse.dialects.attributes import read_attributes
from rocfuse.dialects.definition import Attribute, Unsupported
from rocfuse.dialects.ops.rules import require
from rocfuse.dialects.unknown_attributes import complaint_about
from rocfuse.frontends.vocabulary import packed_weights
from rocfuse.frontends.vocabulary.emission import argument_like
from rocfuse.frontends.vocabulary.operations import cast
from rocfuse.frontends.vocabulary.tensors import Tensor
from rocfuse.mlir import ir
from rocfuse.types.datatypes import BYTES, DType, TensorType

_GATHER, _UNSIGNED = "hip.gather_block_quantized", "unsigned_quant_storage"
ROWS = {
    _GATHER: ("bits", "block_size", "gather_axis", "quantize_axis"),
    "hip.dequant_bnb4": ("N", "K", "block_size", "quant_type"),
}
"""The attributes that each op needs."""


def expand(
    operation: ir.Operation, declared: Sequence[TensorType]
) -> tuple[Mapping[Tensor, ir.Value], Sequence[Tensor]]:
    names, is_gather = ROWS[operation.name], operation.name == _GATHER
    if complaint := complaint_about(operation, (*names, *[_UNSIGNED] * is_gather)):
        raise Unsupported(complaint)
    attributes = read_attributes(dict.fromkeys(names, Attribute("i64")), operation.attributes)
    arguments = {argument_like(x): x for x in list(operation.operands)[1:-1]}
    counts = (3, 4) if is_gather else (2,)
    require(len(declared) == 1 and len(arguments) in counts, f"has {len(arguments)} input(s)")
    if is_gather:
        return arguments, [_gather(list(arguments), attributes, _UNSIGNED in operation.attributes)]
    (packed, absmax), (n, k, size, kind) = arguments, attributes.values()
    return arguments, [packed_weights.dequantize_bnb4(packed, absmax, (n, k), size, kind)]


def _gather(inputs: list[Tensor], attributes: Mapping[str, Any], is_unsigned: bool) -> Tensor:
    (data, indices, scales, *given), (bits, size, axis, along) = inputs, attributes.values()
    for x in (data, *given):
        require(x.dtype in BYTES, f"needs its integers in bytes, not {x.dtype}")
    dtype = DType.UI8 if is_unsigned else data.dtype.byte
    is_last = bits == 8 or along in (-1, data.rank - 1)
    require(is_last, "is supported only with its packed integers along the last axis")
    data = packed_weights.unpack_rows(cast(data, dtype), bits)
    zeros: Tensor | int = 0 if dtype.is_signed else 1 << bits - 1
    for x in given:
        # hip-ep also writes zero points with a byte each.
        is_packed = x.shape != scales.shape or x.shape[-1:] == (1,)
        zeros = (
            packed_weights.unpack_zeros(cast(x, dtype), bits, scales)
            if is_packed
            else cast(x, dtype)
        )
    return packed_weights.gather_blocks(data, indices, scales, zeros, axis, along, size)
