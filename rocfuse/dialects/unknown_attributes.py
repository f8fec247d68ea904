"""Attributes that rocfuse does not know. Any of them may change what its op computes."""

from collections.abc import Container

from rocfuse.dialects.dispatch import PERF_CONFIG
from rocfuse.mlir import ir

SEGMENTS = "operandSegmentSizes"

_FOR_ANY_OP = frozenset({PERF_CONFIG, SEGMENTS, "onnx_node_name"})
"""These say how to run an op, how to read its operands and where it came from."""


def complaint_about(operation: ir.Operation, known: Container[str]) -> str | None:
    """MLIR's convention lets an attribute with a dialect's prefix be dropped, so it passes."""
    for name in operation.attributes:
        if name not in known and name not in _FOR_ANY_OP and "." not in name:
            return f"has the unknown attribute '{name}'"
    return None
