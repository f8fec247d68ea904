"""Philox4x32-10, and the distributions that `rocfuse.random` makes of its bits."""

from collections.abc import Sequence

import numpy as np

from rocfuse.checking.reference.ball import Ball
from rocfuse.checking.reference.rounding import converted, ulp
from rocfuse.checking.reference.rule import ReferenceNode, ReferenceRule
from rocfuse.types.datatypes import Array

_WORD = 2**32
_SERIES_ULPS = 8


def philox(counter: Sequence[Array], key: Sequence[Array]) -> list[Array]:
    """Four words from four and two, each of 32 bits and held in a uint64."""
    words = list(counter)
    for turn in range(10):
        first, second = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = [
            second // _WORD ^ words[1] ^ (key[0] + turn * 0x9E3779B9) % _WORD,
            second % _WORD,
            first // _WORD ^ words[3] ^ (key[1] + turn * 0xBB67AE85) % _WORD,
            first % _WORD,
        ]
    return words


def _words(*numbers: Array) -> list[Array]:
    unsigned = [x.astype(np.uint64) for x in numbers]
    return [word for x in unsigned for word in (x % _WORD, x // _WORD)]


def _standard(node: ReferenceNode, first: Array, second: Array) -> tuple[Array, Array | float]:
    """The sample before it is scaled and moved, and its error."""
    limits = np.finfo(node.precision.numpy)
    if node["distribution"] == "uniform":
        digits = limits.nmant + 1
        return (first >> 64 - digits) / 2**digits, 0.0

    def rounded(integers: Array) -> Array:
        return integers.astype(node.precision.numpy).astype(np.float64)

    u = np.minimum(rounded(first >> 1 | 1) / 2**63, 1 - float(limits.epsneg))
    if node["distribution"] == "normal":
        x = np.sqrt(-2 * np.log(u)) * np.sin(np.pi * rounded(second.astype(np.int64)) / 2**64)
        return x, _SERIES_ULPS * ulp(x, node.precision)
    x = -np.log(-np.log1p(-u))
    return x, _SERIES_ULPS * ulp(np.maximum(np.abs(x), 1), node.precision)


def _random(node: ReferenceNode, key: Array, stream: Array, counter: Array) -> Ball:
    a, b, c, d = philox(_words(counter, stream), _words(key))
    x, error = _standard(node, a + b * _WORD, c + d * _WORD)
    location, scale = (float(node.precision.numpy.type(node[n])) for n in ("location", "scale"))
    y = x * scale + location
    if (location, scale) == (0, 1):
        result = node.near(y, 0, error)
    else:
        result = node.near(y, 1, abs(scale) * (error + np.abs(x) * 2.0**-52))
    if node["distribution"] != "uniform" or scale <= 0:
        return result
    end, dtype = node["location"] + node["scale"], node.result.dtype
    last = converted(np.array(end), dtype)
    if float(last) >= end:
        last = np.nextafter(last, np.array(-np.inf, dtype.numpy))
    return Ball(np.minimum(result.value, float(last)), result.error, node.precision)


RULES = {"rocfuse.random": ReferenceRule(_random)}
