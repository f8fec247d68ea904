"""Reads `hip.multi_head_attention`, `hip.gqa` and `hip.rope` in terms of the op table."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from rocfuse.dialects import constants, table
from rocfuse.dialects.attributes import read_attributes
from rocfuse.dialects.definition import Unsupported
from rocfuse.dialects.ops import opaque
from rocfuse.dialects.ops.rules import require
from rocfuse.dialects.unknown_attributes import complaint_about
from rocfuse.frontends.vocabulary import microsoft_attention, operations, rotary
from rocfuse.frontends.vocabulary.emission import argument_like
from rocfuse.frontends.vocabulary.grouped_query import grouped_query
from rocfuse.frontends.vocabulary.tensors import Tensor, constant
from rocfuse.mlir import ir
from rocfuse.types.datatypes import TensorType

_GQA, _ROPE = "hip.gqa", "hip.rope"
ROWS = {
    row.name: row for row in opaque.ROWS if row.name in (_GQA, _ROPE, "hip.multi_head_attention")
}

# fmt: off
_FLOAT_RANKS = {
    "q": (3, 5), "k": (3, 4, 5), "v": (3, 4), "bias": (1,), "attention_bias": (4,),
    "past_k": (4,), "past_v": (4,), "cos": (2,), "sin": (2,), "head_sink": (1,),
    "k_scale": range(5), "v_scale": range(5),
}
"""The other inputs are integers."""
# fmt: on


def expand(
    operation: ir.Operation, declared: Sequence[TensorType]
) -> tuple[Mapping[Tensor, ir.Value], Sequence[Tensor]]:
    attributes = read_attributes(ROWS[operation.name].attributes, operation.attributes)
    if complaint := complaint_about(operation, attributes):
        raise Unsupported(complaint)
    if operation.name == _ROPE:
        arguments = {argument_like(x): x for x in list(operation.operands)[1:-1]}
        return arguments, [_rope(list(arguments), attributes)]
    values = _named_inputs(operation)
    inputs = {name: argument_like(x) for name, x in values.items()}
    if "seqlens_k" in values and (last := constants.literal(values["seqlens_k"])) is not None:
        inputs["seqlens_k"] = operations.expand(constant(last), inputs["seqlens_k"].shape)
    if operation.name == _GQA:
        require(len(declared) < 4 or attributes["qk_output"], "needs 'qk_output' for 'qk'")
        require(declared[1].rank == 4, f"needs a present key of rank 4, not {declared[1]}")
        total = sum(declared[3].shape[3:]) if len(declared) > 3 else None
        results = grouped_query(inputs, attributes, declared[1].shape[2], total)
    else:
        results = microsoft_attention.multi_head(inputs, attributes, gives_scores=len(declared) > 3)
    return {inputs[name]: x for name, x in values.items()}, results


def _rope(inputs: list[Tensor], attributes: Mapping[str, Any]) -> Tensor:
    """Without positions, the angles are already those of each token."""
    require(len(inputs) in (3, 4), f"has {len(inputs)} input(s)")
    x, *positions, cos, sin = inputs
    settings = [attributes[name] for name in ("num_heads", "rotary_embedding_dim", "interleaved")]
    if positions:
        return rotary.microsoft_rotary_embedding(x, positions[0], (cos, sin), *settings)
    return rotary.rotary_embedding(x, (cos, sin), *settings)


def _named_inputs(operation: ir.Operation) -> dict[str, ir.Value]:
    """hip-ep's text does not say which optional inputs it leaves out, but their types do."""
    slots = ROWS[operation.name].inputs.split()
    given = list(operation.operands)[1 : -len(operation.results)]
    sizes: Any = operation.attributes[table.SEGMENTS]
    stated = tuple(slot for slot, size in zip(slots, list(sizes)[1:]) if size)
    types = [argument_like(x).type for x in given]
    is_packed = types[0].shape[2:] != argument_like(operation.results[0]).shape[2:]

    def fits(chosen: tuple[str, ...]) -> bool:
        names = [slot.rstrip("?") for slot in chosen]
        return (
            all(map(_suits, names, types))
            and ("past_k" in names) == ("past_v" in names)
            and (operation.name != _GQA or ("k" in names) == ("v" in names) != is_packed)
        )

    ways = list(_ways(slots, len(given)))
    chosen = next(filter(fits, ways), stated) if stated == ways[0] else stated
    return {slot.rstrip("?"): x for slot, x in zip(chosen, given)}


def _ways(slots: list[str], count: int) -> Iterator[tuple[str, ...]]:
    """The choices of `count` slots. The first fills them from the left, as the reader does."""
    required = {slot for slot in slots if not slot.endswith("?")}
    return filter(required.issubset, combinations(slots, count))


def _suits(name: str, tensor: TensorType) -> bool:
    if name not in _FLOAT_RANKS:
        return not tensor.dtype.is_float
    may_be_quantised = name.startswith("past")
    return tensor.rank in _FLOAT_RANKS[name] and (tensor.dtype.is_float or may_be_quantised)
