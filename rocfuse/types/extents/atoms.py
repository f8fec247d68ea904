"""What expressions are polynomials of: symbols, and the few functions that are no polynomial."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from zlib import crc32

SAMPLES = 7
LARGEST = 2**31 - 1
"""The most that a symbol can be."""


@dataclass(frozen=True)
class Symbol:
    name: str
    least: int
    typical: int
    most: int

    def __str__(self) -> str:
        is_plain = re.fullmatch(r"[A-Za-z_][\w.]*", self.name, re.ASCII)
        return self.name if is_plain else json.dumps(self.name)

    @cached_property
    def key(self) -> str:
        return f"{self}[{self.least}:{self.typical}:{self.most}]"

    @cached_property
    def samples(self) -> tuple[int, ...]:
        """Its values at a few points, the typical one first. Most false claims fail at one."""
        mixed = crc32(self.name.encode(errors="replace"))
        ends = (self.most if mixed >> bit & 1 else self.least for bit in range(3))
        odd = min(self.least + mixed % 1021, self.most)
        return (self.typical, self.least, self.most, odd, *ends)


def _quotient(number: int, divisor: int) -> int:
    """Only an empty tensor divides by less than 1, and then nothing uses the result."""
    return number // divisor if divisor > 1 else number


def _log2(number: int) -> int:
    """The base-2 logarithm, rounded up."""
    return (max(number, 1) - 1).bit_length()


def _reciprocal(divisor: int, bits: int) -> int:
    """`n // divisor` is `2 * n * this >> bits + log2(divisor)`, for any signed `n` of `bits`."""
    return -(-(1 << min(max(bits, 1), 64) - 1 + _log2(divisor)) // max(divisor, 1))


@dataclass(frozen=True)
class Function:
    arity: int
    apply: Callable[..., int]
    bounds: tuple[int, int] | None = None
    """This is None if the function is monotonic in each argument, so their bounds give its own."""


FUNCTIONS: Mapping[str, Function] = MappingProxyType(
    {
        "div": Function(2, _quotient),
        "min": Function(2, min),
        "max": Function(2, max),
        "log2": Function(1, _log2),
        "reciprocal": Function(2, _reciprocal, (0, 2**64 - 1)),
    }
)
