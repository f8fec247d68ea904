"""The rewrites that reassociate: spelled-out norms and activations, and batch norm folding."""

import math

import numpy as np
import pytest
from support.rewriting import rewrite

from rocfuse import mlir
from rocfuse.passes.pack_weights import PackWeights
from rocfuse.passes.simplify import Simplify
from rocfuse.types.datatypes import DType


def simplified(body, *inputs, tolerance=2e-6):
    return rewrite([Simplify(), PackWeights()], body, *inputs or ["2x8x8xf32"], tolerance=tolerance)


MEANS = {
    "mean": lambda o, x: o.reduce_mean(x, [-1]),
    "sum over n": lambda o, x: o.div(o.reduce_sum(x, [2]), 8),
    "unsqueezed": lambda o, x: o.reshape(o.mul(0.125, o.reduce_sum(x, [2], keepdims=0)), (2, 8, 1)),
}
SQUARES = {
    "mul": lambda o, x: o.mul(x, x),
    "pow": lambda o, x: o.op("rocfuse.pow", x, o.scalar(2, mlir.type_of(x).dtype)),
}
DIVISIONS = {
    "div": lambda o, x, v: o.div(x, o.sqrt(v)),
    "reciprocal": lambda o, x, v: o.mul(o.reciprocal(o.sqrt(v)), x),
    "one over": lambda o, x, v: o.mul(x, o.div(1, o.sqrt(v))),
    "pow": lambda o, x, v: o.mul(x, o.pow(v, exponent=-0.5)),
}


def rms(o, x, mean=MEANS["mean"], square=SQUARES["mul"], divide=DIVISIONS["div"], epsilon=1e-3):
    return divide(o, x, o.add(epsilon, mean(o, square(o, x))))


def centred(o, x):
    return o.sub(x, o.reduce_mean(x, [-1]))


@pytest.mark.parametrize("mean", MEANS.values(), ids=MEANS)
@pytest.mark.parametrize("square", SQUARES.values(), ids=SQUARES)
@pytest.mark.parametrize("divide", DIVISIONS.values(), ids=DIVISIONS)
def test_spellings_of_norms(mean, square, divide):
    def body(o, x):
        layer = rms(o, o.sub(x, mean(o, x)), mean, square, divide)
        affine = o.add(o.weight("8xf32"), o.mul(layer, o.weight("8xf32")))
        return affine, o.mul(o.weight("8xf32"), rms(o, x, mean, square, divide))

    assert simplified(body).names == ["layer_norm", "rms_norm"]


def inverse_deviation(o, x):
    return o.reciprocal(o.sqrt(o.add(o.reduce_mean(o.mul(x, x), [-1]), 1e-3)))


def over(*axes, keepdims=1):
    return lambda o, x: o.reduce_mean(x, list(axes), keepdims=keepdims)


def softmax(o, x, axis=2, peak_axis=2, keepdims=1):
    weights = o.exp(o.sub(x, o.reduce_max(x, [peak_axis])))
    return o.div(weights, o.reduce_sum(weights, [axis], keepdims=keepdims))


def erf_gelu(o, x, root=math.sqrt(2), one=1, half=0.5):  # noqa: B008
    return o.mul(o.mul(x, o.add(o.erf(o.div(x, root)), one)), half)


def tanh_gelu(o, x, cubic=0.044715, power=3.0):
    inner = o.mul(o.add(x, o.mul(o.pow(x, exponent=power), cubic)), math.sqrt(2 / math.pi))
    return o.mul(o.mul(x, 0.5), o.add(o.tanh(inner), 1))


def factored_gelu(o, x):
    inner = o.mul(o.mul(x, 0.7978845608), o.add(1, o.mul(o.mul(0.044715, x), x)))
    return o.mul(x, o.mul(0.5, o.add(1, o.tanh(inner))))


def shared(o, x):
    d = centred(o, x)
    y = rms(o, d)
    return d, y, o.mul(y, o.weight("8xf32"))


FOUND = {
    "bare layer norm": (lambda o, x: rms(o, centred(o, x)), "layer_norm"),
    "no epsilon": (lambda o, x: o.div(x, o.sqrt(over(2)(o, o.mul(x, x)))), "rms_norm"),
    "bias alone": (lambda o, x: o.add(rms(o, centred(o, x)), o.weight("8xf32")), "layer_norm"),
    "two axes": (lambda o, x: rms(o, o.sub(x, over(1, 2)(o, x)), over(1, 2)), "layer_norm"),
    "scale first": (
        lambda o, x: o.mul(o.mul(o.weight("8xf32"), x), inverse_deviation(o, x)),
        "rms_norm",
    ),
    "scale on the statistic": (
        lambda o, x: o.mul(x, o.mul(inverse_deviation(o, x), o.weight("8xf32"))),
        "rms_norm",
    ),
    "residual": (lambda o, x: o.add(rms(o, centred(o, x)), x), "layer_norm add"),
    "bias, then scale": (
        lambda o, x: o.mul(o.add(rms(o, centred(o, x)), o.weight("8xf32")), o.weight("8xf32")),
        "layer_norm mul",
    ),
    "inner values in use": (shared, "reduce_mean sub layer_norm mul"),
    "centred on another axis": (
        lambda o, x: rms(o, o.sub(x, over(1)(o, x))),
        "reduce_mean sub rms_norm",
    ),
    "centred on another tensor": (
        lambda o, x: rms(o, o.sub(x, over(2)(o, o.abs(x)))),
        "abs reduce_mean sub rms_norm",
    ),
    "softmax": (softmax, "softmax"),
    "softmax on an inner axis": (lambda o, x: softmax(o, x, 1, 1), "softmax"),
    "shifted along another axis": (lambda o, x: softmax(o, x, 2, 1), "reduce_max sub softmax"),
    "softmax by reciprocal": (
        lambda o, x: o.mul(o.reciprocal(o.reduce_sum(o.exp(x), [2])), o.exp(x)),
        "softmax",
    ),
    "erf": (erf_gelu, "gelu"),
    "erf of a sum": (lambda o, x: erf_gelu(o, o.mul(o.add(x, 1), 2)), "add mul gelu"),
    "erf, halved first": (
        lambda o, x: o.mul(o.add(1, o.erf(o.mul(math.sqrt(0.5), x))), o.div(x, 2)),
        "gelu",
    ),
    "erf, gating": (lambda o, x: o.mul(erf_gelu(o, x), x), "gelu mul"),
    "tanh": (tanh_gelu, "gelu"),
    "tanh, factored": (factored_gelu, "gelu"),
}


@pytest.mark.parametrize("case", FOUND)
def test_found(case):
    body, names = FOUND[case]
    assert simplified(body).names == names.split()


NEAR_MISSES = {
    "not the last axis": lambda o, x: rms(o, x, over(1)),
    "statistic on the wrong axis": lambda o, x: rms(o, x, over(2, keepdims=0)),
    "unbiased": lambda o, x: rms(o, x, lambda o, s: o.div(o.reduce_sum(s, [2]), 7)),
    "fourth power": lambda o, x: rms(o, x, square=lambda o, x: o.pow(x, exponent=4.0)),
    "no root": lambda o, x: rms(o, x, divide=lambda o, x, v: o.div(x, v)),
    "multiplied": lambda o, x: rms(o, x, divide=lambda o, x, v: o.mul(x, o.sqrt(v))),
    "epsilon is a parameter": lambda o, x: rms(o, x, epsilon=o.weight(np.array(1e-3, "f"))),
    "another tensor": lambda o, x: o.mul(o.abs(x), inverse_deviation(o, x)),
    "sum on the wrong axis": lambda o, x: softmax(o, x, keepdims=0),
    "sum over two axes": lambda o, x: o.div(o.exp(x), o.reduce_sum(o.exp(x), [1, 2])),
    "times the sum": lambda o, x: o.mul(o.exp(x), o.reduce_sum(o.exp(x), [2])),
    "rough root": lambda o, x: erf_gelu(o, x, root=1.4142),
    "other offset": lambda o, x: erf_gelu(o, x, one=1.001),
    "other factor": lambda o, x: erf_gelu(o, x, half=0.501),
    "erf of another tensor": lambda o, x: o.mul(
        o.mul(o.abs(x), o.add(o.erf(o.div(x, math.sqrt(2))), 1)), 0.5
    ),
    "other cubic": lambda o, x: tanh_gelu(o, x, cubic=0.0447),
    "square for cube": lambda o, x: tanh_gelu(o, x, power=2.0),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_miss(case):
    names = simplified(NEAR_MISSES[case], "8x8x8xf32", tolerance=0).names
    assert not {"rms_norm", "layer_norm", "softmax", "gelu"} & set(names)


def test_reassociation_can_be_switched_off():
    def body(o, x):
        return erf_gelu(o, softmax(o, rms(o, x)))

    names = rewrite([Simplify(reassociate=False)], body, "2x8x8xf32").names
    assert not {"rms_norm", "softmax", "gelu"} & set(names)


def test_f64_keeps_an_epsilon_that_f32_cannot_hold():
    assert "rms_norm" not in simplified(rms, "2x8x8xf64", tolerance=0).names


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16], ids=str)
def test_narrow_types_and_casts_around(dtype):
    def body(o, x):
        wide = o.cast(x, DType.F32)
        return (
            o.mul(o.weight(f"8x{dtype}"), o.cast(rms(o, wide), dtype)),
            o.mul(x, o.cast(inverse_deviation(o, wide), dtype)),
            o.cast(o.mul(rms(o, centred(o, wide)), o.weight("8xf32")), dtype),
            o.cast(softmax(o, wide), dtype),
            erf_gelu(o, x),
            tanh_gelu(o, x),
        )

    names = simplified(body, f"2x8x8x{dtype}", tolerance=2e-2).names
    assert names == ["rms_norm", "rms_norm", "layer_norm", "softmax", "gelu", "gelu"]


def group_norm(o, x, named=False, back=(2, 6, 4, 4), affine="6x1x1xf32"):
    neutral = (o.literal(np.full(3, number, np.float32)) for number in (1, 0))
    scale, bias = (o.weight("3xf32"), o.weight("3xf32")) if named else neutral
    y = o.reshape(o.instance_norm(o.reshape(x, (2, 3, 32)), scale, bias), back)
    return o.add(o.mul(y, o.weight(affine)), o.weight(affine)) if affine else y


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, "group_norm"),
        ({"named": True}, "group_norm"),
        ({"affine": None}, "group_norm"),
        ({"affine": "4xf32"}, "group_norm mul add"),
        ({"back": (2, 4, 24), "affine": None}, "reshape instance_norm reshape"),
        ({"back": (1, 6, 32), "affine": None}, "reshape instance_norm reshape"),
    ],
)
def test_group_norm(options, names):
    outcome = simplified(lambda o, x: group_norm(o, x, **options), "2x6x4x4xf32")
    assert outcome.names == names.split()


def batch_norm(o, y, scale=None):
    variance = o.weight(np.array([1e-5, 0.5, 1, 2], np.float32))
    return o.batch_norm(
        y, scale or o.weight("4xf32"), o.weight("4xf32"), o.weight("4xf32"), variance
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 2e-6), ("f16", 4e-3), ("f64", 1e-12)])
@pytest.mark.parametrize("biases", [0, 1])
def test_batch_norm_folds_into_the_convolution(dtype, tolerance, biases):
    def body(o, x):
        bias = [o.weight(f"4x{dtype}") for _ in range(biases)]
        return batch_norm(o, o.convolve(x, o.weight(f"4x2x3x3x{dtype}"), *bias, group=2))

    assert simplified(body, f"1x4x5x5x{dtype}", tolerance=tolerance).names == ["conv"]


def test_batch_norms_that_stay():
    def body(o, x, w, scale):
        used, plain = (o.convolve(x, o.weight("4x2x3x3xf32")) for _ in range(2))
        return (
            used,
            batch_norm(o, used),
            batch_norm(o, plain, scale),
            batch_norm(o, o.convolve(x, w)),
        )

    outcome = simplified(body, "1x2x5x5xf32", "4x2x3x3xf32", "4xf32", tolerance=0)
    assert outcome.names.count("batch_norm") == 3
