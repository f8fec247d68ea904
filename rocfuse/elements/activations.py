"""Activation functions."""

from rocfuse.elements.functions import erf, exp, tanh
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.value import Value


def sigmoid(hardware: Hardware, x: Value) -> Value:
    return 1 / (1 + exp(hardware, -x))


def silu(hardware: Hardware, x: Value) -> Value:
    return x * sigmoid(hardware, x)


def swish(hardware: Hardware, x: Value, alpha: float) -> Value:
    return x * sigmoid(hardware, x * alpha)


def softplus(hardware: Hardware, x: Value) -> Value:
    return x.maximum(0) + exp(hardware, -abs(x)).apply("math.log1p")


def gelu(hardware: Hardware, x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return x * 0.5 * (1 + tanh(hardware, (x + x * x * x * 0.044715) * 0.7978845608028654))
    return x * 0.5 * (1 + erf(hardware, x * 0.7071067811865476))
