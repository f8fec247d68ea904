"""Attributes that rocfuse does not know. Any of them may change what its op computes."""

from collections.abc import Container

from rocfuse.dialects.dispatch import PERF_CONFIG
from rocfuse.mlir import ir

SEGMENTS = "operandSegmentSizes"
SPELLING = "rocfuse.syntax"
"""Records the custom syntax of an op that is unknown, or that has a clause that is."""
UNKNOWN_CLAUSE = "has a clause that rocfuse does not know"

_FOR_ANY_OP = frozenset({PERF_CONFIG, SEGMENTS, "onnx_node_name"})
"""These say how to run an op, how to read its operands and where it came from."""


def unknown_names(operation: ir.Operation, known: Container[str]) -> list[str]:
    """MLIR's convention lets an attribute with a dialect's prefix be dropped, so it passes."""
    others = (name for name in operation.attributes if name not in known)
    return [name for name in others if name not in _FOR_ANY_OP and "." not in name]


def complaint_about(operation: ir.Operation, known: Container[str]) -> str | None:
    if SPELLING in operation.attributes:
        return UNKNOWN_CLAUSE
    for name in unknown_names(operation, known):
        return f"has the unknown attribute '{name}'"
    return None
