"""Reads `hip.multi_head_attention` and `hip.gqa` as `rocfuse.attention` and ordinary ops."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from rocfuse import mlir
from rocfuse.dialects import constants, table
from rocfuse.dialects.attributes import read_attributes
from rocfuse.dialects.definition import Unsupported
from rocfuse.dialects.ops import opaque
from rocfuse.dialects.ops.rules import Unequal, require, require_declared
from rocfuse.dialects.unknown_attributes import complaint_about
from rocfuse.frontends.vocabulary import microsoft_attention
from rocfuse.frontends.vocabulary.operations import expand
from rocfuse.frontends.vocabulary.tensors import Tensor, constant
from rocfuse.mlir import ir
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.symbolic import Undecided

_GQA = "hip.gqa"
ROWS = {row.name: row for row in opaque.ROWS if row.name in (_GQA, "hip.multi_head_attention")}

# fmt: off
_FLOAT_RANKS = {
    "q": (3, 5), "k": (3, 4, 5), "v": (3, 4), "bias": (1,), "attention_bias": (4,),
    "past_k": (4,), "past_v": (4,), "cos": (2,), "sin": (2,), "head_sink": (1,),
    "k_scale": range(5), "v_scale": range(5),
}
"""The other inputs are integers."""
# fmt: on


@dataclass(frozen=True)
class Expansion:
    arguments: Mapping[Tensor, ir.Value]
    results: Sequence[Tensor]
    """One tensor for each of the op's results, computed from the arguments."""


def expansion(operation: ir.Operation) -> Expansion:
    """Raises Unsupported, naming the reason, for an op that is not in a plain form."""
    try:
        return _expansion(operation)
    except Error as error:
        failure = error if isinstance(error, Undecided | Unequal) else Unsupported(error.message)
        raise table.about(operation.name, failure, mlir.place(operation.location)) from None


def _expansion(operation: ir.Operation) -> Expansion:
    require(len(operation.results), "works on memrefs")
    declared = [_type(result) for result in operation.results]
    attributes = read_attributes(ROWS[operation.name].attributes, operation.attributes)
    if complaint := complaint_about(operation, attributes):
        raise Unsupported(complaint)
    values = _named_inputs(operation)
    inputs = {name: Tensor(_type(x)) for name, x in values.items()}
    if "seqlens_k" in values and (last := constants.literal(values["seqlens_k"])) is not None:
        inputs["seqlens_k"] = expand(constant(last), inputs["seqlens_k"].shape)
    if operation.name == _GQA:
        require(len(declared) < 4, "is not supported with the output 'qk'")
        require(declared[1].rank == 4, f"needs a present key of rank 4, not {declared[1]}")
        results = microsoft_attention.grouped_query(inputs, attributes, declared[1].shape[2])
    else:
        results = microsoft_attention.multi_head(inputs, attributes, gives_scores=len(declared) > 3)
    for wanted, found in zip(declared, results):
        require_declared(wanted, found.type)
    return Expansion({inputs[name]: x for name, x in values.items()}, results[: len(declared)])


def _type(value: ir.Value) -> TensorType:
    tensor = mlir.describe(value.type)
    if tensor is None:
        raise Error(f"has the unsupported type {value.type}")
    require(tensor.is_static, f"has the dynamic shape {tensor}")
    return tensor


def _named_inputs(operation: ir.Operation) -> dict[str, ir.Value]:
    """hip-ep's text does not say which optional inputs it leaves out, but their types do."""
    slots = ROWS[operation.name].inputs.split()
    given = list(operation.operands)[1 : -len(operation.results)]
    sizes: Any = operation.attributes[table.SEGMENTS]
    stated = tuple(slot for slot, size in zip(slots, list(sizes)[1:]) if size)
    types = list(map(_type, given))
    is_packed = types[0].shape[2:] != _type(operation.results[0]).shape[2:]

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
