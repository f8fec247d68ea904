"""Constants, ranges and conversions."""

import numpy as np

from rocfuse.frontends.aten.rules.operands import Rule, Rules, filled, typed
from rocfuse.frontends.vocabulary.operations import iota
from rocfuse.frontends.vocabulary.tensors import Operand, Tensor, constant
from rocfuse.types.datatypes import DType, TensorType


def _fill(out: TensorType, value: Operand) -> Tensor:
    return filled(out.shape, value, out.dtype)


def _always(value: int) -> Rule:
    """The arguments give only the shape."""
    return lambda out, *_: _fill(out, value)


def _range(out: TensorType, start: float, _end: float, step: float = 1) -> Tensor:
    wide = DType.F64 if out.dtype.is_float else DType.I64
    return iota(out.size, wide) * step + start


RULES: Rules = {
    "constant": lambda out, elements: constant(np.reshape(elements, out.shape), out.dtype),
    "zeros zeros_like new_zeros": _always(0),
    "empty.memory_format empty_like empty_strided empty_permuted": _always(0),
    "new_empty new_empty_strided": _always(0),
    "ones ones_like new_ones": _always(1),
    "scalar_tensor": _fill,
    "full full_like fill.Scalar fill.Tensor copy": lambda out, _, value: _fill(out, value),
    "new_full": lambda out, _, _size, value: _fill(out, value),
    "arange": lambda out, end: _range(out, 0, end),
    "arange.start arange.start_step": _range,
    "_to_copy convert_element_type": lambda out, x: typed(x, out.dtype),
}
