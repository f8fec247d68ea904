"""Casts between every pair of types, against exact rational arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from support.accuracy import edges, random_bits
from support.graphs import graph

import rocfuse
from rocfuse.types.datatypes import ALL_TYPES, DType

pytestmark = pytest.mark.sweep

TYPES = [dtype for dtype in DType if dtype in ALL_TYPES and not dtype.value.startswith("si")]


def run(body, x, arch="gfx942"):
    return rocfuse.compile(str(graph(body, x)), arch=arch).run([x], device="sim")


def nearest(number, dtype):
    if number == 0 or not math.isfinite(number):
        return float(number)
    info = ml_dtypes.finfo(dtype.numpy)
    exponent = abs(number).bit_length() if isinstance(number, int) else math.frexp(number)[1]
    step = Fraction(2) ** (max(exponent - 1, info.minexp) - info.nmant)
    size = round(abs(Fraction(number)) / step) * step
    return math.copysign(math.inf if size > float(info.max) else size, number)


def cast(number, dtype):
    if dtype.is_bool:
        return number != 0
    if dtype.is_float:
        return nearest(number, dtype)
    info = np.iinfo(dtype.numpy)
    if isinstance(number, float):
        return 0 if math.isnan(number) else int(min(max(number, info.min), info.max))
    return (number - info.min) % 2**dtype.bits + info.min


def ties(exponents):
    """Half way between two values of bf16, f16 or f32, where a second rounding would go wrong."""
    halves = [Fraction(odd, 2**bits) for bits in (8, 11, 24) for odd in (1, 3, -1)]
    return [(1 + half) * Fraction(2) ** e for e in exponents for half in (0, *halves)]


@np.errstate(all="ignore")
def samples(dtype):
    if dtype.is_bool:
        return np.array([False, True])
    if dtype.is_float:
        exponents = (-150, -134, -127, -25, -15, 0, 7, 8, 15, 16, 31, 32, 63, 64, 128)
        centres = np.array(ties(exponents), np.float64).astype(dtype.numpy)
        bits = centres.view(f"u{dtype.bytes}")
        near = np.concatenate([bits - 1, bits, bits + 1]).view(dtype.numpy)
        return np.concatenate([edges(dtype), near, -near, random_bits(dtype, 64)])
    exponents = [
        e for e in (0, 7, 8, 15, 23, 24, 25, 31, 37, 38, 51, 52, 63, 64) if e <= dtype.bits
    ]
    near = {s * (int(tie) + d) for tie in ties(exponents) for d in (-1, 0, 1) for s in (1, -1)}
    wrapped = np.array(sorted({cast(n, dtype) for n in near}), dtype.numpy)
    return np.concatenate([wrapped, random_bits(dtype, 64)])


@pytest.mark.parametrize("arch", ["gfx942", "sm_80"])
@pytest.mark.parametrize("source", TYPES, ids=str)
def test_every_cast(source, arch):
    x = samples(source)
    targets = [dtype for dtype in TYPES if dtype != source]
    results = run(lambda b, x: [b.cast(x, dtype) for dtype in targets], x, arch)
    for dtype, got in zip(targets, results, strict=True):
        for number, result in zip(x.tolist(), got.tolist()):
            # Unlike ==, repr matches a NaN and tells the zeros apart.
            assert repr(result) == repr(cast(number, dtype)), f"{number} as {dtype}"


def test_a_round_trip_through_f16_rounds():
    [got] = run(lambda b, x: b.cast(b.cast(x, DType.F16), DType.F32), np.float32([1 / 7]))
    assert got.tolist() == [0.142822265625]


def test_every_bit_counts_toward_a_bool():
    assert run(lambda b, x: b.cast(x, DType.I1), np.int32([256, 0]))[0].tolist() == [True, False]
    two = np.uint8([2, 0]).view(np.bool_)
    assert run(lambda b, x: b.cast(x, DType.I32), two)[0].tolist() == [1, 0]


def test_a_folded_cast_saturates_as_the_kernel_does():
    def body(b, x):
        folded = [b.cast(b.scalar(end, DType.F32), DType.I32) for end in (np.inf, -np.inf)]
        return [b.cast(x, DType.I32), *folded]

    computed, *folded = run(body, np.float32([np.inf, -np.inf]))
    assert computed.tolist() == [int(end) for end in folded] == [2**31 - 1, -(2**31)]
