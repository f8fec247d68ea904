"""Discrete Fourier transforms, as matmuls with tables of cosines.

A signal is [rows, samples, parts], where the parts are a real one, or a real and an imaginary one.
A short transform is one matmul. A longer one is factored (Cooley and Tukey), or, if its length is
open or has a large prime factor, written as a convolution of a length that factors (Bluestein).
"""

import math

from rocfuse.dialects.ops.rules import require
from rocfuse.frontends.vocabulary.operations import (
    cast,
    flip,
    iota,
    narrow,
    pad,
    positions,
    precise,
    reshape,
    transpose,
    unsqueeze,
    where,
)
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant, integers
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import least, possibly, surely, symbols_in

FORWARD, INVERSE = -1, 1
"""The sign of the exponent."""

_LONGEST_DIRECT = 512
_RADIX = 64
_LONGEST_OPEN = _RADIX**2 * _LONGEST_DIRECT // 2
"""Bluestein's convolution is twice as long as the signal, and then takes three factors."""
_LONGEST = 2**30
_RESIDUE = 2.0**-60
"""This much of a real signal's sum stands for 0 in the imaginary part of its first and last bins.

Exporters write a phase as `atan(imaginary / real)`, plus pi if `imaginary > 0` and else minus pi.
With an exact 0, a negative first bin would get -pi where PyTorch and onnxruntime give pi. In the
last bin the real part can round to 0 too, which would give a NaN.
"""


def fitted(x: Tensor, length: int) -> Tensor:
    """The signal cut, or padded with zeros, to `length`."""
    if surely(length <= x.shape[1]):
        return narrow(x, 1, 0, length)
    return pad(x, 1, 0, length - x.shape[1])


def transform(x: Tensor, sign: int, bins: int, parts: int = 2) -> Tensor:
    """The first `parts` of the first `bins` sums. They are not divided by the length."""
    n = x.shape[1]
    require(n >= 1, "needs a length of at least 1")
    most = _LONGEST_OPEN if symbols_in(n) else _LONGEST
    require(n <= most, f"has a length of {n}, above the limit of {most}")
    if surely(n <= _LONGEST_DIRECT):
        return _direct(x, sign, bins, parts)
    factors = None if symbols_in(n) else _factors(n)
    whole = _factored(x, sign, factors) if factors else _by_convolution(x, sign)
    if x.shape[2] == 1:
        # Two sums are real, and rounding errors would give their phases arbitrary signs.
        places, total = positions(whole, 1), narrow(narrow(whole, 1, 0, 1), 2, 0, 1)
        residue = where(places.equals(0), -total, total) * _RESIDUE
        whole = where(is_own_mirror(places, n) & constant([False, True]), residue, whole)
    return narrow(narrow(whole, 1, 0, bins), 2, 0, parts)


def is_own_mirror(bins: Tensor, n: int) -> Tensor:
    """A real signal's other bins come in conjugate pairs."""
    return bins.equals(0) | (bins * 2).equals(n)


def _cosines(steps: Tensor, n: int, quarters: Tensor, dtype: DType) -> Tensor:
    """The cosine of `steps / n` turns and `quarters` right angles. Its zeros are exact."""
    phase = apply("hip.mod", steps * 4 + quarters * n, integers(4 * n), fmod=0)
    beyond = abs(phase - 2 * n) - n
    # Tables that are made when compiling cost nothing to get right to the last digit.
    wide = DType.F64 if phase.known is not None else dtype
    return cast(apply("hip.sin", cast(beyond, wide) * (math.pi / 2) / n), dtype)


def _roots(steps: Tensor, n: int, dtype: DType) -> Tensor:
    """exp(2 pi i `steps` / `n`), with a last axis for the parts."""
    return _cosines(unsqueeze(steps, -1), n, integers([0, -1]), dtype)


def _times(a: Tensor, b: Tensor) -> Tensor:
    """The complex product. `a` may be real."""
    if a.shape[-1] == 1:
        return a * b
    real, imaginary = narrow(b, -1, 0, 1), narrow(b, -1, 1, 1)
    return a * real + flip(a, -1) * (imaginary * constant([-1, 1], a.dtype))


def _direct(x: Tensor, sign: int, bins: int, parts: int) -> Tensor:
    rows, n, given = x.shape
    steps = reshape(iota(n) * sign, (n, 1, 1, 1)) * reshape(iota(bins), (bins, 1))
    quarters = reshape(iota(given), (given, 1, 1)) - iota(parts)
    cosines = _cosines(steps, n, quarters, x.dtype)
    if (given, parts) == (1, 2):
        doubled, is_imaginary = reshape(iota(bins) * 2, (bins, 1)), constant([False, True])
        cosines = where(doubled.equals(n) & is_imaginary, _RESIDUE, cosines)
        cosines = where(doubled.equals(0) & is_imaginary, -_RESIDUE, cosines)
    table = reshape(cosines, (n * given, bins * parts))
    sums = apply("hip.matmul", precise(reshape(x, (rows, n * given))), table)
    return reshape(sums, (rows, bins, parts))


def _factors(n: int) -> list[int] | None:
    """As few lengths of direct transforms as will do, and as alike. None for too large a prime."""
    primes = []
    for prime in range(2, _LONGEST_DIRECT + 1):
        while n % prime == 0:
            primes.append(prime)
            n //= prime
    for count in range(2, len(primes) + 1) if n == 1 else ():
        factors = [1] * count
        for prime in reversed(primes):
            factors[factors.index(min(factors))] *= prime
        if max(factors) <= _LONGEST_DIRECT:
            return factors
    return None


def _factored(x: Tensor, sign: int, factors: list[int]) -> Tensor:
    rows, n, _ = x.shape
    first, *others = factors
    if not others:
        return _direct(x, sign, n, 2)
    rest = math.prod(others)

    def swapped(y: Tensor, major: int, minor: int) -> Tensor:
        grid = reshape(y, (rows, major, minor, y.shape[-1]))
        return reshape(transpose(grid, (0, 2, 1, 3)), (rows * minor, major, y.shape[-1]))

    columns = reshape(_direct(swapped(x, first, rest), sign, first, 2), (rows, rest, first, 2))
    twiddles = _roots(unsqueeze(iota(rest) * sign, 1) * iota(first), n, x.dtype)
    sums = _factored(swapped(_times(columns, twiddles), rest, first), sign, others)
    return reshape(swapped(sums, first, rest), (rows, n, 2))


def _by_convolution(x: Tensor, sign: int) -> Tensor:
    """Since 2jk = j^2 + k^2 - (k - j)^2, the transform is a convolution between two chirps."""
    n = x.shape[1]
    factors, needed = [_RADIX], -(-(2 * n - 1) // _RADIX)
    while possibly(needed > _LONGEST_DIRECT):
        factors.append(least(needed, _RADIX))
        needed = -(-needed // _RADIX)
    factors.append(needed)
    length = math.prod(factors)

    def chirp(places: Tensor, sign: int) -> Tensor:
        return _roots(unsqueeze(places * places * sign, 0), 2 * n, x.dtype)

    # Near its end, a circular convolution's filter holds the negative distances.
    places = iota(length)
    distances = where(places < n, places, (places.like(length) - places).minimum(n))
    own = chirp(iota(n), sign)
    signal = _factored(fitted(_times(x, own), length), FORWARD, factors)
    weights = _factored(chirp(distances, -sign), FORWARD, factors) / length
    return _times(fitted(_factored(_times(signal, weights), INVERSE, factors), n), own)
