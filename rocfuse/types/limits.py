"""The sizes past which any input is refused. docs/reference/limits.md lists every limit."""

import math

from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DYNAMIC, Shape
from rocfuse.types.extents.symbolic import bounds

MOST_AXES = 32
"""The rank limit for a model's tensors. Parts of NumPy stop here, and rewrites split axes."""
DEEPEST_CONTROL_FLOW = 32
"""How many branches and loop bodies may lie inside each other."""
MOST_TENSOR_BYTES = 2**48
MOST_TEXT_BYTES = 4 << 30
MOST_BYTECODE_BYTES = 64 << 30
MOST_ONNX_BYTES = 2 << 30
"""Protobuf's own limit. External data does not count."""


def require_tensor(shape: Shape, element_bytes: int) -> None:
    """The message is a clause, to follow the name of what has the tensor."""
    if len(shape) > MOST_AXES:
        raise Error(f"has a tensor of {len(shape)} axes, more than the limit of {MOST_AXES}")
    require_bytes(shape, element_bytes)


def require_bytes(shape: Shape, element_bytes: int) -> None:
    if span(shape, element_bytes) > MOST_TENSOR_BYTES:
        extents = "x".join("?" if n == DYNAMIC else str(n) for n in shape)
        limit = MOST_TENSOR_BYTES >> 40
        raise Error(f"has a {extents} tensor, which is too large for the limit of {limit} TiB")


def span(shape: Shape, element_bytes: int) -> int:
    """Bytes, with empty and unknown axes left out: NumPy refuses huge extents in an empty array."""
    return math.prod(max(bounds(n)[0], 1) for n in shape) * element_bytes


def require_size(size: int, most: int, what: str) -> None:
    if size > most:
        raise Error(f"{what} is larger than the limit of {most >> 30} GiB")
