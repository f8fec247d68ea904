"""The ops that the host runs: read-backs, and what `--convert-to-host` makes of dispatches."""

from rocfuse import mlir
from rocfuse.dialects.attributes import read_attributes, write_attributes
from rocfuse.dialects.definition import Attribute
from rocfuse.mlir import ir
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType

READ_BACK = "rocfuse.read_back"
"""Waits for one i64, which must equal `extent`. A symbol that has no value yet gets it so."""
READ_BACK_ATTRIBUTES = {"extent": Attribute("extent"), "what": Attribute("string", "a value")}
DEFINES_SYMBOLS = frozenset({READ_BACK})
"""These ops give values to the symbols that they are the first to mention."""

BUFFER = "rocfuse.buffer"
"""Memory for launches to write. In the workspace, it starts where the last of `above` ends."""
STAGE = "rocfuse.stage"
"""The launches between two waits, which run as one graph."""
SELECT = "rocfuse.select"
"""Runs the first of its variants whose guard holds, unless all of `results` are empty."""
VARIANT = "rocfuse.variant"
LAUNCH = "rocfuse.launch"

FALLBACK = "fallback"
"""Marks a variant that replaces the one before it where cooperative launches are not possible."""


def read_back(scalar: ir.Value, extent: int, what: str) -> ir.Operation:
    values = {"extent": extent, "what": what}
    return mlir.create(READ_BACK, [scalar], **write_attributes(READ_BACK_ATTRIBUTES, values))


def reading_of(op: ir.Operation) -> tuple[int, str]:
    """A read-back's extent, and what messages call the value."""
    tensor = mlir.describe(op.operands[0].type)
    if tensor is None or tensor.dtype is not DType.I64 or any(n != 1 for n in tensor.typical.shape):
        raise Error(f"needs a tensor of one i64, not {op.operands[0].type}")
    if tensor.symbols:
        raise Error(f"needs a tensor of fixed shape, not {tensor}")
    values = read_attributes(READ_BACK_ATTRIBUTES, op.attributes)
    return values["extent"], values["what"]
