"""hip-ep's ops that have no row in the op table, and are written in terms of ops that do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects import constants, table
from rocfuse.dialects.conditions import conditions_of
from rocfuse.dialects.definition import Unsupported
from rocfuse.dialects.ops.rules import Unequal, require, require_declared
from rocfuse.frontends.conditions import relying_also_on
from rocfuse.frontends.hip import attention_ops, onnx_ops, packed_ops, quantized_ops
from rocfuse.frontends.vocabulary.emission import argument_like
from rocfuse.frontends.vocabulary.tensors import Tensor
from rocfuse.mlir import ir
from rocfuse.support.errors import Error
from rocfuse.types.extents.symbolic import Undecided

_FAMILIES = (attention_ops, onnx_ops, packed_ops, quantized_ops)
RULES = {name: family.expand for family in _FAMILIES for name in family.ROWS}


@dataclass(frozen=True)
class Expansion:
    arguments: Mapping[Tensor, ir.Value]
    results: Sequence[Tensor]
    """One tensor for each of the op's results, computed from the arguments."""


def expansion(operation: ir.Operation) -> Expansion:
    """Raises Unsupported, naming the reason, for an op that is not in a plain form."""
    try:
        require(len(operation.results), "works on memrefs")
        declared = [argument_like(result).type for result in operation.results]
        _require_whole_constants(operation)
        with relying_also_on(conditions_of(operation.parent)):
            arguments, results = RULES[operation.name](operation, declared)
        for wanted, found in zip(declared, results):
            require_declared(wanted, found.type)
    except Error as error:
        failure = error if isinstance(error, Undecided | Unequal) else Unsupported(error.message)
        raise table.about(operation.name, failure, mlir.place(operation.location)) from None
    return Expansion(arguments, results[: len(declared)])


def _require_whole_constants(operation: ir.Operation) -> None:
    packed = quantized_ops.packed_inputs(operation)
    for number, x in enumerate(list(operation.operands)[1:]):
        complaint = f"takes whole bytes for input {number}, but that constant has half of them"
        require(number in packed or not constants.is_half_stored(x), complaint)
