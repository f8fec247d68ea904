"""Floats that are computed from symbols. Kernels compute them, in f64 as Python would."""

import operator
from collections.abc import Callable
from functools import partial, reduce

from rocfuse.dialects.ops.rules import require
from rocfuse.frontends.aten.graph import Node, Real, symbols_of
from rocfuse.frontends.vocabulary.tensors import Operand, Tensor, apply, constant
from rocfuse.types.datatypes import DType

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
    if not symbols_of(real):
        return real.value()
    others = user.arguments[_OPERANDS.get(user.operator.partition(".")[0], 0) :]
    require(real in user.arguments and real not in others, "needs a fixed float")
    return _computed(real)


def _computed(x: Real | float) -> Tensor:
    if isinstance(x, Real):
        return _FUNCTIONS[x.function](*map(_computed, x.arguments))
    return constant(x, DType.F64)
