"""Folds and casts of weights do not leave their type's range, whichever weights are bound."""

import numpy as np
import pytest
from support.rewriting import build, rewrite

import rocfuse
from rocfuse.passes.fuse import Fuse
from rocfuse.passes.merge_siblings import MergeSiblings
from rocfuse.passes.narrow import Narrow
from rocfuse.passes.pack_weights import PackWeights
from rocfuse.passes.simplify import Simplify
from rocfuse.runtime.format import packing
from rocfuse.runtime.format.manifest import PackingStep
from rocfuse.types.datatypes import DType, TensorType


def normalised(dtype, weight, gamma, variance):
    """The parameters of a convolution with 16 products to a sum, and of its batch norm."""
    statistics = (np.full(16, x, np.float32) for x in (gamma, 0, 0, variance))
    arrays = [np.full((16, 16, 1, 1), weight, dtype), *statistics]
    return {f"w{n}": array for n, array in enumerate(arrays, 1)}


@pytest.mark.parametrize(
    ("dtype", "options", "cases"),
    [
        # The input, each weight, gamma and the variance.
        (np.float16, {}, [(125, 0.05, 0.2, 4e4), (4e3, 0.05, 1e-5, 4e4), (1e-4, 500, 8, 1e-4)]),
        (np.float32, {}, [(1e30, 1e-25, 1e-20, 1), (1e-30, 1e25, 1e20, 1)]),
        (np.float32, {"dtype": "f16"}, [(1, 1e6, 1, 1e14), (1, 1e-9, 1e8, 1), (1, 0, 1, 1)]),
    ],
)
def test_a_folded_batch_norm(dtype, options, cases):
    def body(o, x):
        weights, *statistics = map(o.weight, normalised(dtype, 1, 1, 1).values())
        return o.batch_norm(o.convolve(o.abs(x), weights), *statistics, epsilon=0.0)

    shape = (1, 16, 4, 4)
    program = rocfuse.compile(build(body, np.ones(shape, dtype)), "gfx90a", **options)
    assert len(program.manifest.launches) == 1
    for x, weight, gamma, variance in cases:
        bound = program.bind(normalised(dtype, weight, gamma, variance))
        [y] = bound.run([np.full(shape, x, dtype)], "sim")
        np.testing.assert_allclose(y, 16 * x * weight * gamma / variance**0.5, rtol=2e-3)


def test_plans_of_the_first_release_fit_a_folded_batch_norm():
    def body(o, x):
        y = o.convolve(x, o.weight("8x4x3x3xf32"))
        return o.batch_norm(y, *(o.weight("8xf32") for _ in range(4)))

    module = build(body, "1x4x6x6xf32")
    for step in (Simplify(), Narrow(), PackWeights()):
        step.run(module)
    [graph] = Fuse("gfx942").run_and_explain(module).graphs
    assert graph.fingerprint == "b2878b636834962ee4d44e0fb0be4324"


def test_narrowed_factors_that_do_not_fit_are_refused():
    def body(o, x):
        return o.mul(o.matmul(x, o.weight("4x4xf32")), o.weight("4xf32"))

    program = rocfuse.compile(build(body, "4x4xf32"), "gfx942", dtype="f16")

    def run(matrix, factor):
        weights = {"w1": np.diag(np.float32(matrix)), "w2": np.full(4, factor, np.float32)}
        return program.bind(weights).run([np.ones((4, 4), np.float32)], "sim")[0][0].tolist()

    assert run([65504, 1e-9, 0, -1], 1) == [65504, 0, 0, -1]
    assert run([1e-30] * 4, 1e-9) == [0] * 4
    for matrix, factor, complaint in [
        ([1, 1, 1, -1e5], 1, "'w1' is too large for f16: .* 1e\\+05; .* bf16"),
        ([1e-7] * 4, 1, "'w1' is too small for f16"),
        ([1] * 4, 1e5, "'w2' is too large for f16"),
    ]:
        with pytest.raises(rocfuse.Error, match=complaint):
            run(matrix, factor)


@pytest.mark.parametrize(
    ("product", "shape"),
    [
        (lambda o, x, w: o.convolve(x, w), (8, 4, 1, 1)),
        (lambda o, x, w: o.matmul(x, w), (4, 8)),
        (lambda o, x, w: o.matmul(x, w, transB=1), (8, 4)),
    ],
)
def test_merged_siblings_are_checked_one_by_one(product, shape):
    ones = np.ones(shape, np.float32)

    def body(o, x):
        return [product(o, x, o.weight(ones)) for _ in range(2)]

    program = rocfuse.compile(build(body, "1x4x4x4xf32"), "gfx942", dtype="f16")
    assert len(program.manifest.launches) == 1
    with pytest.raises(rocfuse.Error, match="'w2' is too small for f16"):
        program.bind({"w1": ones, "w2": ones * 1e-7}).run([np.ones((1, 4, 4, 4), "f")], "sim")


def test_tiny_literal_filters_stay_in_f32_when_they_are_merged():
    def body(o, x):
        return [o.convolve(x, o.literal(np.full((8, 4, 1, 1), n, np.float32))) for n in (1, 1e-8)]

    rewrite([MergeSiblings(), Narrow()], body, "1x4x4x4xf32", tolerance=1e-3)


def test_the_host_takes_maxima_as_a_kernel_does():
    rows = np.float32([[-0.0, 0.0], [0.0, -0.0], [-0.0, -1], [-2, -1], [np.nan, 1], [-3, 2]])
    step = PackingStep("y", "reduce_max", ("x",), TensorType((6, 1), DType.F32))
    maxima = packing.evaluate(step, [rows]).ravel().tolist()
    assert str(maxima) == "[0.0, 0.0, -0.0, -1.0, nan, 2.0]"
