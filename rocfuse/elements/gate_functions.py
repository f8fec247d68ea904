"""The activation functions that a recurrent op can name, and their text: `tanh,elu(0.5)`."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

from rocfuse.elements import activations, functions
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.value import Value, fma, select
from rocfuse.support.errors import Error

_FUNCTIONS: Mapping[str, tuple[int, Callable[..., Value]]] = MappingProxyType(
    {
        "sigmoid": (0, activations.sigmoid),
        "tanh": (0, functions.tanh),
        "relu": (0, lambda _, x: x.maximum(0)),
        "softplus": (0, activations.softplus),
        "softsign": (0, lambda _, x: x / (abs(x) + 1)),
        "leaky_relu": (1, lambda _, x, a: select(x < 0, x * a, x)),
        "thresholded_relu": (1, lambda _, x, a: select(x <= a, 0, x)),
        "elu": (1, lambda _, x, a: select(x < 0, x.apply("math.expm1") * a, x)),
        "affine": (2, lambda _, x, a, b: fma(x, a, b)),
        "scaled_tanh": (2, lambda hardware, x, a, b: functions.tanh(hardware, x * b) * a),
        "hard_sigmoid": (2, lambda _, x, a, b: fma(x, a, b).maximum(0).minimum(1)),
    }
)
"""How many numbers each takes, and its code."""


@dataclass(frozen=True)
class GateFunction:
    name: str
    numbers: tuple[float, ...] = ()

    def __call__(self, hardware: Hardware, x: Value) -> Value:
        return _FUNCTIONS[self.name][1](hardware, x, *self.numbers)

    def __str__(self) -> str:
        return self.name + (f"({' '.join(map(repr, self.numbers))})" if self.numbers else "")


def parse_functions(text: str) -> tuple[GateFunction, ...]:
    return tuple(_parse(item.strip()) for item in text.split(","))


def _parse(text: str) -> GateFunction:
    match = re.fullmatch(r"(\w+)(?:\((.*)\))?", text)
    if match is None or match[1] not in _FUNCTIONS:
        raise Error(f"has the unknown activation '{text}'; known: {', '.join(_FUNCTIONS)}")
    count, _ = _FUNCTIONS[match[1]]
    try:
        numbers = tuple(map(float, (match[2] or "").split()))
    except ValueError:
        numbers = (math.nan,)
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        raise Error(f"has the activation '{text}', which takes {count} finite numbers")
    return GateFunction(match[1], numbers)
