"""Elementary functions."""

from collections.abc import Callable

from rocfuse.datatypes import DType
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.value import Value


def exp(_: Hardware, x: Value) -> Value:
    return x.apply("math.exp")


def log(_: Hardware, x: Value) -> Value:
    return x.apply("math.log")


def tanh(_: Hardware, x: Value) -> Value:
    return x.apply("math.tanh")


def erf(_: Hardware, x: Value) -> Value:
    return x.apply("math.erf")


def softmax_weight(result: DType) -> Callable[[Hardware, Value, Value], Value]:
    """`exp(x - peak)` for `x <= peak`, as exact as a softmax of type `result` needs it."""
    return lambda hardware, x, peak: exp(hardware, x - peak)
