"""Moves ops on weights from the GPU, in every run, to the host, once."""

from dataclasses import dataclass
from typing import ClassVar

from rocfuse import mlir
from rocfuse.dialects import constants, dispatch, table
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.graph import Graph, GraphPass, is_constant
from rocfuse.passes.rewrites.replay import can_replay, replayed_inputs

__all__ = ["PackWeights", "is_constant"]

LARGEST_GROWTH = 4
"""How many times the elements of the constants that it is made from a packed array may have."""
SMALL_ELEMENTS = 4096
"""An array of this size is packed whatever it is made from."""


@dataclass(frozen=True)
class PackWeights(GraphPass):
    """Mark the ops on constants that the host evaluates when weights are loaded."""

    name: ClassVar[str] = "pack-weights"

    def rewrite_graph(self, graph: Graph) -> None:
        # For each constant or packed value, how many elements of constants it is made from.
        substance: dict[ir.Value, int] = {}
        for operation in graph.operations():
            if operation.name in constants.CONSTANT_OPS:
                if tensor := mlir.describe(operation.result.type):
                    substance[operation.result] = tensor.size
            elif _first_input(operation) in substance:
                op = graph.view(operation)
                if not (op and all(x in substance for x in op.data_inputs()) and can_replay(op)):
                    continue
                elements = sum(substance[x] for x in set(replayed_inputs(op)))
                if op.result.size <= max(SMALL_ELEMENTS, LARGEST_GROWTH * elements):
                    operation.attributes[dispatch.PACKED] = ir.UnitAttr.get()
                    substance[operation.result] = min(elements, op.result.size)


def _first_input(operation: ir.Operation) -> ir.Value | None:
    """Rules most ops out for much less than a view costs."""
    row = table.TABLE.get(operation.name)
    if row is None or len(operation.operands) <= row.has_context:
        return None
    return operation.operands[int(row.has_context)]
