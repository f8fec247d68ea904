import numpy as np
import pytest
from support.rewriting import rewrite

from rocfuse.passes.merge_siblings import MergeSiblings
from rocfuse.passes.pack_weights import PackWeights
from rocfuse.passes.simplify import Simplify


def merged(body, *inputs):
    passes = [MergeSiblings(), Simplify(reassociate=False), PackWeights()]
    return rewrite(passes, body, *inputs or ["6x8xf32"], tolerance=1e-6)


def linear(o, x, width=8, bias=True):
    y = o.matmul(x, o.weight(f"8x{width}xf32"))
    return o.add(o.weight(f"{width}xf32"), y) if bias else y


def attend(o, q, k, v):
    return o.matmul(o.softmax(o.matmul(q, k, transB=1)), v)


ATTENTION = ["slice"] * 3 + ["matmul", "softmax", "matmul"]


@pytest.mark.parametrize("biases", [(1, 1, 1), (1, 0, 1), (0, 0, 0)])
def test_q_k_and_v(biases):
    def body(o, x):
        return attend(o, *(linear(o, x, n, bias) for n, bias in zip((8, 8, 16), biases)))

    assert merged(body, "2x6x8xf32").names == ["matmul", *["add"] * any(biases), *ATTENTION]


@pytest.mark.parametrize("transposed", [0, 1])
def test_gemms(transposed):
    def body(o, x):
        addends = o.weight("1x8xf32"), None, o.weight("f32")
        attributes = {"transB": transposed, "alpha": 0.5, "beta": 2.0}
        return attend(o, *(o.gemm(x, o.weight("8x8xf32"), c, **attributes) for c in addends))

    assert merged(body).names == ["gemm", *ATTENTION]


def test_a_scale_after_the_heads_are_split_joins_the_epilogue():
    def body(o, x):
        q, k, v = (o.transpose(o.reshape(linear(o, x), (6, 2, 4)), (1, 0, 2)) for _ in range(3))
        return attend(o, o.mul(q, 0.3), o.div(k, 3), v)

    names = merged(body).names
    assert names[:7] == ["matmul", "add", "mul", "div", "slice", "slice", "slice"]
    assert not {"mul", "div"} & set(names[7:])


def test_siblings_of_a_merged_sibling_with_weights_in_common():
    def body(o, x):
        q, k = linear(o, x), linear(o, x)
        w = o.neg(o.weight("8x8xf32"))
        return attend(o, o.matmul(q, w), o.matmul(q, o.neg(w)), k), attend(o, o.matmul(x, w), k, k)

    assert merged(body).names.count("matmul") == 2 + 4


@pytest.mark.parametrize(("rows", "products"), [(4, 2), (1024, 3)])
def test_gate_and_up_merge_only_if_the_product_is_short(rows, products):
    def body(o, x):
        return linear(o, o.mul(o.silu(linear(o, x)), linear(o, x)))

    assert merged(body, f"{rows}x8xf32").names.count("matmul") == products


def test_a_returned_sibling_is_merged_too():
    def body(o, x):
        q, k, v = (linear(o, x) for _ in range(3))
        return attend(o, q, k, v), o.transpose(o.reshape(v, (6, 2, 4)), (1, 0, 2))

    assert [op.result.shape[-1] for op in merged(body).views("matmul")[:1]] == [24]


def scores(o, q, k):
    return o.matmul(q, k, transB=1)


NEAR_MISSES = {
    "epilogues": lambda o, x: scores(o, o.gelu(linear(o, x)), o.tanh(linear(o, x))),
    "one epilogue": lambda o, x: scores(o, o.gelu(linear(o, x)), linear(o, x)),
    "other left operand": lambda o, x: scores(o, linear(o, x), linear(o, o.neg(x))),
    "computed weights": lambda o, x: scores(
        o, linear(o, x), o.matmul(x, o.tanh(o.weight("8x8xf32")))
    ),
    "other flags": lambda o, x: scores(o, linear(o, x), o.matmul(x, o.weight("8x8xf32"), transB=1)),
    "batched weights": lambda o, x: scores(o, linear(o, x), o.matmul(x, o.weight("2x8x8xf32"))),
    "addend for each row": lambda o, x: scores(
        o, *(o.gemm(x, o.weight("8x8xf32"), o.weight("6x1xf32")) for _ in range(2))
    ),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_miss(case):
    assert "slice" not in merged(NEAR_MISSES[case]).names


def test_a_missing_bias_keeps_the_sign_of_zero():
    def body(o, x):
        attributes = {"alpha": -1.0}
        pair = (o.gemm(x, o.weight("8x8xf32"), c, **attributes) for c in (None, o.weight("8xf32")))
        return [o.reduce_max(y, [1]) for y in pair]

    outcome = rewrite([MergeSiblings()], body, np.zeros((2, 8), np.float32))
    assert outcome.names.count("gemm") == 1


def test_convolutions_of_one_image_and_window():
    def body(o, x):
        biased = o.convolve(x, o.weight("8x4x3x3xf32"), o.weight("8xf32"))
        padded = o.convolve(x, o.weight("8x4x3x3xf32"), pads=(1, 1, 1, 1))
        others = (o.convolve(x, o.weight(f"{w}xf32")) for w in ("16x4x3x3", "5x4x3x3", "8x4x1x1"))
        return [o.tanh(biased), padded, *others]

    outcome = merged(body, "2x4x5x5xf32")
    assert [op.result.shape[1] for op in outcome.views("conv")] == [24, 8, 5, 8]
    assert outcome.names.count("slice") == 2


def test_convolutions_with_folded_batch_norms_keep_their_scales():
    def body(o, x):
        weights = ("8x4x1x1xf32", "8xf32", "8xf32")
        return [o.convolve(x, *map(o.weight, weights[:count])) for count in (3, 2, 3)]

    outcome = merged(body, "1x4x3x3xf32")
    assert [(op.result.shape[1], op.has(3)) for op in outcome.views("conv")] == [(16, 1), (8, 0)]
