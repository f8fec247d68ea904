"""The comparison catches small faults, and raises no alarm at legal differences."""

import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.graphs import graph, main_graph

from rocfuse import Error
from rocfuse.checking.compare import Expectation, compare
from rocfuse.checking.inputs import random_inputs
from rocfuse.checking.reference.evaluator import expect
from rocfuse.types.datatypes import DType, TensorType

FLOATS = (np.float16, bfloat16, np.float32, np.float64)


def expected(body, *inputs, numerics="exact"):
    module = graph(body, *inputs)
    return expect(main_graph(module), inputs, numerics=numerics)[0]


def op(name, **attributes):
    return lambda b, *inputs: b.op(name, *inputs, **attributes)


def normal(dtype, *shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def nudged(x, ulps):
    """Away from zero."""
    bits = x.view(f"i{x.itemsize}")
    return (bits + np.asarray(ulps, bits.dtype)).view(x.dtype)


def test_a_mismatch_names_the_element_both_values_and_the_bounds():
    wanted = Expectation(np.float32([[1, 2], [3, 4]]), np.zeros((2, 2)), np.full((2, 2), 5.0))
    assert compare(np.float32([[0, 5], [3, 4]]), wanted) is None
    assert str(compare(np.float32([[1, 2], [6, -1]]), wanted)) == (
        "element [1, 0] is 6.0, but the reference gives 3.0 and allows anything from 0.0 to 5.0 "
        "(2 of 4 elements differ)"
    )


@pytest.mark.parametrize(
    ("actual", "reference"),
    [
        (np.float16([np.nan]), np.float16([1])),
        (np.float16([1]), np.float16([np.nan])),
        (np.float16([65504]), np.float16([np.inf])),
        (np.float16([-np.inf]), np.float16([np.inf])),
        (np.float32([0.0]), np.float32([-0.0])),
        (np.int64([2**62 + 1]), np.int64([2**62])),
        (np.uint8([2]).view(bool), np.array([True])),
    ],
)
def test_exact_results_must_be_exact(actual, reference):
    assert compare(reference, Expectation.exactly(reference)) is None
    assert compare(actual, Expectation.exactly(reference)).index == (0,)


def test_another_type_is_an_error():
    with pytest.raises(Error, match="tensor<2xf32> with a reference of tensor<1x2xf32>"):
        compare(np.zeros(2, np.float32), Expectation.exactly(np.zeros((1, 2), np.float32)))


def test_division_by_zero_may_give_anything():
    wanted = expected(op("hip.div"), np.int32([6, 6]), np.int32([0, 2]))
    assert compare(np.int32([-99, 3]), wanted) is None
    assert compare(np.int32([-99, 4]), wanted).index == (1,)


@pytest.mark.parametrize("dtype", FLOATS)
def test_arithmetic_is_allowed_no_error_and_a_function_a_few_ulps(dtype):
    x = normal(dtype, 100)
    product, power = expected(op("hip.mul"), x, x), expected(op("hip.exp"), x)
    assert compare(nudged(product.value, 1), product).wrong == 100
    narrow = x.itemsize == 2
    assert compare(nudged(power.value, 2 if narrow else 6), power).wrong == 100
    assert narrow or compare(nudged(power.value, 3), power) is None


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("depth", [64, 4608])
def test_a_product_may_be_summed_in_any_order_but_may_lose_nothing(dtype, depth):
    a, b = normal(dtype, 16, depth), normal(dtype, depth, 16, seed=1)
    wanted = expected(op("hip.matmul"), a, b)
    terms = a.astype(np.float32)[:, None, :] * b.astype(np.float32).T
    one_by_one = terms.cumsum(axis=-1)
    assert compare(one_by_one[..., -1].astype(dtype), wanted) is None
    assert compare(terms.sum(axis=-1).astype(dtype), wanted) is None
    assert compare(one_by_one[..., -17].astype(dtype), wanted).wrong > 230
    assert compare(one_by_one[..., -2].astype(dtype), wanted).wrong > 128
    swapped = wanted.value.copy()
    swapped[3, [4, 5]] = swapped[3, [5, 4]]
    assert compare(swapped, wanted).index == (3, 4)


def test_narrow_products_and_narrow_sums_are_caught():
    a, b = normal(np.float32, 16, 256), normal(np.float32, 256, 16, seed=1)
    tf32 = [(x.view(np.int32) & ~0x1FFF).view(np.float32) for x in (a, b)]
    assert compare(tf32[0] @ tf32[1], expected(op("hip.matmul"), a, b)) is not None
    a, b = a.astype(np.float16), b.astype(np.float16)
    in_f16 = (a[:, None, :] * b.T).cumsum(axis=-1)[..., -1]
    assert compare(in_f16, expected(op("hip.matmul"), a, b)) is not None


def test_equal_terms_may_be_summed_one_by_one():
    x = np.full((1, 4096), 0.1, np.float32)
    wanted = expected(lambda b, x: b.op("hip.reduce_sum", x, b.integers([1])), x)
    assert compare(x.cumsum(axis=1)[:, -1:], wanted) is None


def _softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _layer_norm(x):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(axis=-1, keepdims=True) + np.float32(1e-5))


# Each is an op that amplifies a difference in `e`, and the same op as a kernel might do it.
AMPLIFIERS = {
    "cancellation": (lambda b, e, y: b.op("hip.sub", e, y), np.subtract),
    "pole": (
        lambda b, e, y: b.op("hip.reciprocal", b.op("hip.sub", e, y)),
        lambda e, y: 1 / (e - y),
    ),
    "domain": (
        lambda b, e, y: b.op("hip.sqrt", b.op("hip.sub", e, y)),
        lambda e, y: np.sqrt(e - y),
    ),
    "floor": (lambda b, e, y: b.op("hip.floor", e), lambda e, y: np.floor(e)),
    "cast": (lambda b, e, y: b.cast(e, DType.I32), lambda e, y: e.astype(np.int32)),
    "less": (lambda b, e, y: b.op("hip.less", e, y), np.less),
    "equal": (lambda b, e, y: b.op("hip.equal", e, y), np.equal),
    "mod": (lambda b, e, y: b.op("hip.mod", e, y, fmod=1), np.fmod),
    "sin": (lambda b, e, y: b.op("hip.sin", e), lambda e, y: np.sin(e)),
    "tan": (lambda b, e, y: b.op("rocfuse.tan", e), lambda e, y: np.tan(e)),
    "where": (
        lambda b, e, y: b.op("hip.where", b.op("hip.less", e, y), y, b.op("hip.neg", y)),
        lambda e, y: np.where(e < y, y, -y),
    ),
    "bits": (
        lambda b, e, y: b.op("rocfuse.bit_xor", b.cast(e, DType.I32), b.cast(y, DType.I32)),
        lambda e, y: e.astype(np.int32) ^ y.astype(np.int32),
    ),
    "gather": (
        lambda b, e, y: b.op("hip.gather_elements", y, b.cast(e, DType.I32), axis=1),
        lambda e, y: np.take_along_axis(y, e.astype(np.int32).clip(0, 31), 1),
    ),
    "count": (
        lambda b, e, y: b.op("hip.reduce_sum", b.cast(e, DType.I32), b.integers([1])),
        lambda e, y: e.astype(np.int32).sum(1, np.int32, keepdims=True),
    ),
    "argmax": (
        lambda b, e, y: b.op("rocfuse.argmax", b.op("hip.div", e, y), axis=1),
        lambda e, y: (e / y).argmax(1, keepdims=True),
    ),
    "product": (
        lambda b, e, y: b.op("hip.matmul", b.op("hip.sub", e, y), y, transB=1),
        lambda e, y: (e - y) @ y.T,
    ),
    "softmax": (
        lambda b, e, y: b.op("hip.miopen.softmax", b.op("hip.sub", e, y)),
        lambda e, y: _softmax(e - y),
    ),
    "norm": (
        lambda b, e, y: b.op("hip.layer_norm", b.op("hip.sub", e, y), b.scalar(1, DType.F32)),
        lambda e, y: _layer_norm(e - y),
    ),
}


@pytest.mark.parametrize("name", AMPLIFIERS)
def test_an_amplified_legal_error_is_no_alarm(name):
    build, imitate = AMPLIFIERS[name]
    generator = np.random.default_rng(0)
    whole = np.ceil(2 ** generator.uniform(0, 1, (32, 32)) ** np.linspace(1, 28, 32)[:, None])
    x = np.log(whole).astype(np.float32)
    power = np.exp(x.astype(np.float64)).astype(np.float32)
    y = nudged(power, generator.integers(-3, 4, x.shape))
    wanted = expected(lambda b, x, y: build(b, b.op("hip.exp", x), y), x, y)
    with np.errstate(all="ignore"):
        results = [imitate(nudged(power, generator.integers(-3, 4, x.shape)), y) for _ in range(9)]
    assert any(not np.array_equal(r, wanted.value, equal_nan=True) for r in results)
    assert [compare(result, wanted) for result in results] == [None] * 9


def test_doubt_about_one_element_does_not_loosen_the_others():
    x = np.log(np.float32([8, 8.5]))
    wanted = expected(lambda b, x: b.op("hip.floor", b.op("hip.exp", x)), x)
    assert (wanted.low.tolist(), wanted.high.tolist()) == ([7, 8], [8, 8])


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_only_fast_numerics_may_skip_a_rounding(dtype):
    def multiply_add(b, x, y, z):
        return b.op("hip.add", b.op("hip.mul", x, y), z)

    x, y = normal(dtype, 200), normal(dtype, 200, seed=1)
    z = -(x * y)
    fused = (x.astype(np.float64) * y + z).astype(dtype)
    assert compare(fused, expected(multiply_add, x, y, z)) is not None
    fast = expected(multiply_add, x, y, z, numerics="fast")
    assert compare(fused, fast) is None
    assert compare(x * y + z, fast) is None
    assert compare(fused + np.abs(z) * dtype(0.01), fast).wrong > 190


def test_random_inputs_have_their_types_and_follow_the_seed():
    types = {str(dtype): TensorType((5, 7), dtype) for dtype in DType}
    first, again, other = (random_inputs(types, seed) for seed in (1, 1, 2))
    for name, tensor in types.items():
        assert (first[name].shape, first[name].dtype) == (tensor.shape, tensor.dtype.numpy)
        assert first[name].tobytes() == again[name].tobytes() != other[name].tobytes()


def test_judging_needs_no_mlir():
    script = (
        "import sys, rocfuse.checking.compare, rocfuse.checking.inputs;"
        "sys.exit('rocfuse.mlir' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
