"""Constants, ranges, conversions, and floats that are computed from symbols."""

import operator
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from rocfuse.dialects.ops.rules import require
from rocfuse.frontends.aten.graph import Node, Real, symbols_of
from rocfuse.frontends.aten.rules.operands import Rule, Rules, filled, typed
from rocfuse.frontends.vocabulary.operations import iota
from rocfuse.frontends.vocabulary.tensors import Operand, Tensor, apply, constant
from rocfuse.types.datatypes import DType, TensorType


def _fill(out: TensorType, value: Operand) -> Tensor:
    return filled(out.shape, value, out.dtype)


def _always(value: int) -> Rule:
    """Make a rule that fills its result with `value` and ignores the arguments."""
    return lambda out, *_: _fill(out, value)


def _range(out: TensorType, start: float, _end: float, step: float = 1) -> Tensor:
    wide = DType.F64 if out.dtype.is_float else DType.I64
    return iota(out.size, wide) * step + start


_OPERANDS = {"add": 2, "sub": 2, "rsub": 2, "mul": 2, "div": 2, "scalar_tensor": 1, "full": 2}
"""The operators whose first few arguments may as well be tensors as numbers, and how many."""

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "float": lambda x: x,
    "add": lambda *terms: reduce(operator.add, terms),
    "mul": lambda *factors: reduce(operator.mul, factors),
    "div": operator.truediv,
    "pow": partial(apply, "rocfuse.pow"),
    "sqrt": partial(apply, "hip.sqrt"),
}


def as_operand(real: Real, user: Node) -> Operand:
    """Kernels compute a float that depends on symbols, in f64 as Python would."""
    if not symbols_of(real):
        return real.value()
    others = user.arguments[_OPERANDS.get(user.operator.partition(".")[0], 0) :]
    require(real in user.arguments and real not in others, "needs a fixed float")
    return _computed(real)


def _computed(x: Real | float) -> Tensor:
    if isinstance(x, Real):
        return _FUNCTIONS[x.function](*map(_computed, x.arguments))
    return constant(x, DType.F64)


RULES: Rules = {
    "constant": lambda out, elements: constant(np.reshape(elements, out.shape), out.dtype),
    "zero zeros zeros_like new_zeros": _always(0),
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
