"""The rewrites that change no bit, and the driver."""

import itertools

import numpy as np
import pytest
from support.rewriting import build, kernel_ops, operations, rewrite

from rocfuse import mlir
from rocfuse.dialects.syntax.reader import parse
from rocfuse.mlir import ir
from rocfuse.passes.merge_siblings import MergeSiblings
from rocfuse.passes.narrow import Narrow
from rocfuse.passes.pack_weights import PackWeights
from rocfuse.passes.simplify import Simplify
from rocfuse.passes.split_rows import SplitRows
from rocfuse.types.datatypes import DType, TensorType

EXACT = [Simplify(reassociate=False)]
X = np.array([0.0, -0.0, 1 / 7, -3, np.inf, np.nan] * 4, np.float32).reshape(2, 1, 3, 4)


def full(number, *shape):
    return np.full(shape, number, np.float32)


CASES = {
    "dead": (lambda o, x: [o.exp(o.neg(x)), o.abs(x)][1], "abs"),
    "repeated": (lambda o, x: o.add(o.exp(o.mul(x, 2)), o.exp(o.mul(x, 2))), "mul exp add"),
    "other literal": (lambda o, x: o.add(o.mul(x, 0.0), o.mul(x, -0.0)), "mul mul add"),
    "other attribute": (
        lambda o, x: [o.leaky_relu(x, alpha=0.0), o.leaky_relu(x, alpha=-0.0)],
        "leaky_relu leaky_relu",
    ),
    "equal parameters": (
        lambda o, x: [o.mul(x, o.weight(full(2))), o.mul(x, o.weight(full(2)))],
        "mul mul",
    ),
    "reshapes": (lambda o, x: o.reshape(o.reshape(x, (6, 4)), (3, 8)), "reshape"),
    "reshaped back": (lambda o, x: o.reshape(o.reshape(x, (8, 3)), X.shape), ""),
    "transposes": (
        lambda o, x: o.transpose(o.transpose(x, (3, 0, 2, 1)), (2, 0, 3, 1)),
        "transpose",
    ),
    "transposed back": (lambda o, x: o.transpose(o.transpose(x, (3, 0, 1, 2)), (1, 2, 3, 0)), ""),
    "unit axis moved": (lambda o, x: o.transpose(x, (0, 2, 3, 1)), "reshape"),
    "whole slice": (lambda o, x: o.slice(x, 3, 0, 100), ""),
    "reversal": (lambda o, x: o.slice(x, 3, -1, -100, -1), "slice"),
    "no padding": (lambda o, x: o.pad(x, [0] * 8), ""),
    "shifting pad": (lambda o, x: o.pad(x, [0, 0, 0, 1, 0, 0, 0, -1]), "pad"),
    "tile once": (lambda o, x: o.tile(x, [1] * 4), ""),
    "expands": (lambda o, x: o.expand(o.expand(x, (2, 5, 3, 4)), (2, 2, 5, 3, 4)), "expand"),
    "empty part": (lambda o, x: o.concat([o.slice(x, 3, 0, 0), x], 3), ""),
    "gathered range": (lambda o, x: o.gather(x, np.array([[1, 2]]), axis=3), "slice reshape"),
    "gathered last": (lambda o, x: o.gather(x, np.array(-1), axis=-1), "slice reshape"),
    "gather that wraps": (lambda o, x: o.gather(x, [-1, 0], axis=3), "gather"),
    "gather that skips": (lambda o, x: o.gather(x, [0, 2], axis=3), "gather"),
    "times one": (lambda o, x: o.div(o.mul(1, o.mul(x, full(1, 4))), 1), ""),
    "one over": (lambda o, x: o.div(1, x), "div"),
    "ones that broadcast": (lambda o, x: o.mul(x, full(1, 5, 1, 1)), "expand"),
    "parameter of ones": (lambda o, x: o.mul(x, o.weight(full(1, 4))), "mul"),
    "neutral zeros": (lambda o, x: o.sub(o.add(x, -0.0), 0.0), ""),
    "zeros that change a sign": (lambda o, x: [o.add(x, 0.0), o.sub(x, -0.0)], "add sub"),
    "true": (lambda o, x: o.where(np.array(True), x, o.exp(x)), ""),
    "false": (lambda o, x: o.where(np.zeros(4, bool), x, o.exp(x)), "exp"),
    "mixed": (lambda o, x: o.where(np.array([True, False, True, True]), x, 3), "where"),
    "implicit broadcast": (lambda o, x: o.add(x, o.expand(o.weight("4xf32"), X.shape)), "add"),
    "needed broadcast": (lambda o, x: o.add(o.expand(x, (2, 5, 3, 4)), 2), "expand add"),
    "folded": (lambda o, x: o.mul(x, o.sqrt(o.div(o.scalar(2, DType.F32), 3))), "mul"),
    "inexact to fold": (lambda o, x: o.mul(x, o.exp(o.scalar(2, DType.F32))), "exp mul"),
    "parameter to fold": (lambda o, x: o.mul(x, o.neg(o.weight("4xf32"))), "neg mul"),
}


@pytest.mark.parametrize("case", CASES)
def test_rewrite(case):
    body, names = CASES[case]
    assert rewrite(EXACT, body, X).names == names.split()


@pytest.mark.parametrize("extent", [4, 4000])
def test_a_splat_becomes_a_scalar(extent):
    outcome = rewrite(EXACT, lambda o, x: o.max(x, full(-0.0, 2, extent)), f"2x{extent}xf32")
    assert outcome.views("max")[0].types[1].shape == ()


def test_only_a_literal_exponent_becomes_an_attribute():
    def body(o, x):
        exponents = o.scalar(3, DType.F32), o.weight(full(3))
        return [o.op("rocfuse.pow", x, exponent) for exponent in exponents]

    assert [op.name for op in rewrite(EXACT, body, X).views("pow")] == ["hip.pow", "rocfuse.pow"]


CAST_TYPES = [
    DType(name) for name in ["i1", "i8", "ui8", "i32", "i64", "f16", "bf16", "f32", "f64"]
]


@pytest.mark.parametrize("source", CAST_TYPES, ids=str)
def test_every_pair_of_casts_keeps_its_bits(source):
    numbers = [0, 1, -1, 127, -128, 255, 2049, 70001, 2**24 + 2**16 + 1, -(2**31)]
    with np.errstate(all="ignore"):
        x = np.array([*numbers, 1 / 7] if source.is_float else numbers).astype(source.numpy)

    def body(o, x):
        return [o.cast(o.cast(x, a), b) for a, b in itertools.product(CAST_TYPES, repeat=2)]

    rewrite(EXACT, body, x)


@pytest.mark.parametrize(("outer", "inner", "casts"), [("f16", "f32", 0), ("f32", "f16", 2)])
def test_a_round_trip_goes_only_if_it_widens(outer, inner, casts):
    def body(o, x):
        return o.cast(o.cast(x, DType(inner)), DType(outer))

    assert rewrite(EXACT, body, f"9x{outer}").names == ["cast"] * casts


def test_a_cast_to_a_byte_boolean_is_no_identity():
    def body(o, x):
        return o.op("hip.cast", x, to=9, result=TensorType((5,), DType.UI8))

    assert rewrite(EXACT, body, "5xui8").names == ["cast"]


@pytest.mark.parametrize(
    ("pads", "fill", "mode", "folds"),
    [
        ([0, 0, 1, 2, 0, 0, 3, 0], None, "constant", True),
        ([0, 0, 1, 1, 0, 0, 1, 1], 0, "constant", True),
        ([0, 0, 1, 1, 0, 0, 1, 1], 1, "constant", False),
        ([0, 0, 1, 1, 0, 0, 1, 1], None, "reflect", False),
        ([0, 0, -1, 1, 0, 0, 1, 1], None, "constant", False),
        ([1, 0, 1, 1, 0, 0, 1, 1], None, "constant", False),
    ],
)
def test_pad_into_conv(pads, fill, mode, folds):
    def body(o, x):
        padded = o.pad(x, pads, fill, mode=mode)
        return o.convolve(padded, o.weight("3x2x3x3xf32"), pads=(1, 0, 0, 1))

    assert rewrite(EXACT, body, "1x2x5x5xf32").names == ["pad", "conv"][folds:]


FOREIGN = """
func.func @main_graph(%c: !hip.context, %x: tensor<4xf32>, %d: tensor<?xf32>) -> tensor<4xf32> {
  %e0 = tensor.empty() : tensor<4xf32>
  %y = hip.tanh(%c) ins(%x : tensor<4xf32>) outs(%e0 : tensor<4xf32>) : tensor<4xf32>
  %unused = "other.print"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  %dynamic = hip.neg(%c) ins(%d : tensor<?xf32>) outs(%d : tensor<?xf32>) : tensor<?xf32>
  %r = "other.region"() ({
    %e1 = tensor.empty() : tensor<4xf32>
    %dead = hip.neg(%c) ins(%y : tensor<4xf32>) outs(%e1 : tensor<4xf32>) : tensor<4xf32>
    "other.yield"(%y) : (tensor<4xf32>) -> ()
  }) : () -> tensor<4xf32>
  return %r : tensor<4xf32>
}
func.func private @declared(!hip.context)
"""


@pytest.mark.parametrize("kind", [Simplify, Narrow, MergeSiblings, SplitRows, PackWeights])
def test_unknown_ops_and_their_regions_stay(kind):
    module = parse(FOREIGN, "foreign.mlir", mlir.new_context())
    kind(functions=("main_graph", "declared")).run(module)
    module.operation.verify()
    kept = [op for op in operations(module) if op.name not in ("tensor.empty", "hip.cast")]
    names = ["hip.tanh", "other.print", "hip.neg", "other.region", "func.return"]
    assert [op.name for op in kept] == names
    _, dead, terminator = mlir.ops_in(mlir.body_of(kept[3]))
    assert str(dead.operands[1].type) == str(terminator.operands[0].type) == "tensor<4xf32>"


def test_other_functions_stay():
    module = parse(FOREIGN, "foreign.mlir", mlir.new_context())
    before = str(module)
    Simplify(functions=("declared",)).run(module)
    assert str(module) == before


def test_a_new_op_takes_the_location_of_the_one_it_replaces():
    def body(o, x):
        inner = o.reshape(x, (6, 4))
        with ir.Location.name("outer"):
            return o.reshape(inner, (3, 8))

    module = build(body, X)
    Simplify().run(module)
    assert [mlir.place(op.location) for _, op in kernel_ops(module)] == ["outer"]


@pytest.mark.slow
def test_long_chains_need_no_recursion():
    def body(o, x):
        w = o.weight("4x4xf32")
        for _ in range(600):
            x, w = o.mul(o.neg(x), 1), o.neg(o.neg(w))
        return o.add(o.matmul(x, w), o.matmul(x, o.neg(w)))

    passes = [Simplify(), MergeSiblings(), SplitRows(), Narrow(), PackWeights()]
    module = build(body, "4x4xf32")
    for each in passes:
        each.run(module)
    assert [name for name, _ in kernel_ops(module)].count("neg") == 600
