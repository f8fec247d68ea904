import itertools
import math
import operator
import random

import numpy as np
import pytest

from rocfuse import Error
from rocfuse.types.extents.assumptions import so_that, so_that_equal
from rocfuse.types.extents.atoms import LARGEST, Symbol
from rocfuse.types.extents.symbolic import (
    Condition,
    Undecided,
    bounds,
    greatest,
    least,
    of,
    possibly,
    surely,
    symbols_in,
    typical,
)
from rocfuse.types.extents.text import parse
from rocfuse.types.extents.values import call, substitute

A, B = of(Symbol("a", 1, 3, 9)), of(Symbol("b b", 0, 4, 12))
N, M = of(Symbol("n", 1, 128, LARGEST)), of(Symbol("m", 1, 1, LARGEST))
POINTS = [{"a": a, "b b": b} for a, b in itertools.product(range(1, 10), range(13))]


def random_pair(rng, depth):
    """An expression, and its value at every point."""
    if depth == 0:
        x = rng.choice([A, B, A, B, rng.randint(-9, 9)])
        return x, np.array([substitute(x, point) for point in POINTS])
    (x, xs), (y, ys) = random_pair(rng, depth - 1), random_pair(rng, rng.randrange(depth))
    if rng.random() < 0.4:
        if ys.min() < 1 or rng.random() < 0.6:
            y = ys = rng.randint(1, 8)
        divide = rng.choice([operator.floordiv, operator.mod])
        return divide(x, y), divide(xs, ys)
    plain = [(f, f) for f in (operator.add, operator.sub, operator.mul)]
    ours, theirs = rng.choice([*plain, (least, np.minimum), (greatest, np.maximum)])
    return ours(x, y), theirs(xs, ys)


@pytest.mark.parametrize("seed", range(4))
def test_values_bounds_proofs_and_text_agree_with_plain_arithmetic(seed):
    rng = random.Random(seed)
    for _ in range(80):
        x, values = random_pair(rng, rng.randint(1, 4))
        assert [substitute(x, point) for point in POINTS] == list(values), x
        assert bounds(x)[0] <= values.min() and values.max() <= bounds(x)[1]
        assert not surely(x > int(values.min())) and not surely(x < int(values.max()))
        assert possibly(x <= int(values.min())) and possibly(x >= int(values.max()))
        assert parse(repr(x)) == x == parse(str(x), {s.name: s for s in symbols_in(x)})


def test_what_shape_rules_lean_on():
    assert N * M * 384 // (M * 12 * N) == 32
    assert (N * M - 1) // N == M - 1
    assert ((N + 6 - 7) // 2 + 1 + 2 - 3) // 2 + 1 == (N + 3) // 4
    assert (N - 2) * (M + 5) % (M + 5) == 0
    assert surely(N % 8 < 8) and surely(N % 8 >= 0) and surely(least(N, 512) <= N)
    assert surely(N * M >= N) and typical(N * M + 1) == 129


def test_an_open_question_is_never_answered():
    assert isinstance(N > 5, Condition)
    with pytest.raises(Undecided, match="whether n >= 6"):
        max(5, N)
    for use in (range, float, np.zeros):
        with pytest.raises((Error, TypeError)):
            use(N)


def test_a_difference_is_taken_for_granted_only_if_it_is_proved():
    for undecided in (B, A - 1, A != 1, A != B, A % 2):
        with pytest.raises(TypeError, match=r"may equal .*surely\(\) or possibly\(\)"):
            bool(undecided)
    assert possibly(A != 1) and not surely(A != 1)
    assert A and A != 0 and A != 10 and A != A + B + 1 and surely(A != -B)
    assert not possibly(A + B != B + A)
    assert (A, 2) != (B, 2) and A != "a" and 1 not in (A, B)


def test_assumptions_narrow_and_merge():
    assert so_that((N - 3) // 2 + 1 >= 1) == {"n": of(Symbol("n", 3, 128, LARGEST))}
    divisor = of(Symbol("m", 0, 1, LARGEST))
    assert so_that(-476 % divisor < divisor) == so_that(5 % divisor >= -divisor) == {"m": M}
    assert so_that_equal(least(N, 100), N) == {"n": of(Symbol("n", 1, 100, 100))}
    assert so_that_equal(N, M) == {"m": N}
    assert so_that_equal(N, 7) == {"n": 7}
    assert so_that_equal(A, 70) is None


@pytest.mark.parametrize("bits", [32, 64])
def test_division_by_multiplying_is_exact(bits):
    rng, top = random.Random(0), 2 ** (bits - 1) - 1
    for divisor in [1, 2, 3, 7, 641, top, top // 2 + 1, *(rng.randint(1, top) for _ in range(50))]:
        factor, shift = call("reciprocal", divisor, bits), call("log2", divisor)
        assert factor < 2**bits and shift < bits
        for n in (0, divisor - 1, divisor, top, top - top % divisor - 1, rng.randint(0, top)):
            assert 2 * n * factor >> bits + shift == n // divisor


@pytest.mark.parametrize(
    "text",
    [
        "",
        "1 +",
        "n",
        "n[3:2:1]",
        "__import__('os')",
        "div(1)",
        "1, 2",
        '"\\q"',
        "log2(" * 99,
        "2**9",
        '"n',
        pytest.param(" " * 2**16, id="spaces"),
        pytest.param('"' + '\\"' * 30000, id="quotes"),
        pytest.param(
            "*".join([f"max({'*'.join(['n[0:1:1000000000]'] * 30)}, 1)"] * 30), id="too large"
        ),
    ],
)
def test_bad_text_is_refused(text):
    with pytest.raises(Error):
        parse(text)


def test_many_factors_are_not_multiplied_out_for_ever():
    many = [of(Symbol(f"n{k}", 1, 2, 3)) for k in range(32)]
    assert possibly(math.prod(many) >= many[0])
    with pytest.raises(Error, match="more than 4096 terms"):
        math.prod(n + 1 for n in many)
