"""Which ops hip-ep puts in a chain. rocfuse can compile more; this is what a drop-in may fuse."""

from rocfuse.dialects.definition import Op
from rocfuse.dialects.ops import formula
from rocfuse.dialects.ops.pointwise import HIP_EP_POINTWISE
from rocfuse.types.datatypes import DType

POINTWISE = frozenset(row.name for row in (*HIP_EP_POINTWISE, *formula.ROWS))
"""A formula is there only if the host asked for its op to be fused."""
TRANSPOSE = "hip.transpose"
ANCHORS = frozenset({"hip.conv", "hip.matmul", "hip.gemm"})
RESHAPES = frozenset({"tensor.expand_shape", "tensor.collapse_shape"})

_FLOATS = (DType.F16, DType.BF16, DType.F32)
_WIDE_INTEGERS = (DType.I32, DType.I64)
_TYPES = (*_FLOATS, *_WIDE_INTEGERS, DType.I1, DType.I8, DType.I16)


def is_fusible(op: Op) -> bool:
    """Judge a pointwise op or a transpose. It has a view, so it is static and well typed."""
    if op.name not in POINTWISE and op.name != TRANSPOSE:
        return False
    result = op.result
    if result.rank == 0 or any(tensor.dtype not in _TYPES for tensor in (result, *op.types)):
        return False
    match op.name:
        case "hip.div":
            return result.dtype in _FLOATS or result.dtype in _WIDE_INTEGERS
        case "hip.mod":
            return result.dtype in _WIDE_INTEGERS and op["fmod"] == 0
        case "hip.sign":
            return result.dtype is not DType.I1
        case "hip.bias_gelu" | "hip.fast_gelu":
            return op.types[0] == result
    return True


def only_moves_data(op: Op) -> bool:
    if op.name == "hip.cast":
        return op.types[0] == op.result
    return op.name == TRANSPOSE or op.name in RESHAPES
