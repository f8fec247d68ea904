import numpy as np
import pytest
from support.rewriting import rewrite

from rocfuse import Error
from rocfuse.dialects import table
from rocfuse.passes.narrow import Narrow
from rocfuse.passes.pack_weights import PackWeights
from rocfuse.passes.simplify import Simplify
from rocfuse.types.datatypes import DType, TensorType

LOWEST = float(np.finfo(np.float32).min)
KEPT = np.array([[1, 1, 0, 0], [1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 1]])
"""The third row is masked in full."""


@pytest.fixture(params=["f16", "bf16"])
def dtype(request):
    return request.param


def narrowed(dtype, body, *inputs):
    passes = [Narrow(dtype), Simplify(reassociate=False), PackWeights()]
    return rewrite(passes, body, *inputs, tolerance=5e-3 if dtype == "f16" else 4e-2)


def linear(o, x):
    return o.matmul(x, o.mul(o.weight("4x4xf32"), 0.5))


def test_casts_are_only_at_the_edges(dtype):
    def body(o, x):
        y = o.max(o.add(linear(o, x), o.weight("4xf32")), 0)
        return o.layer_norm(o.transpose(y, (1, 0)), o.weight("4xf32"), o.weight("4xf32"))

    outcome = narrowed(dtype, body, "4x4xf32")
    assert outcome.names == ["cast", "matmul", "add", "max", "transpose", "layer_norm", "cast"]
    [norm] = outcome.views("layer_norm")
    assert [str(tensor.dtype) for tensor in norm.types] == [dtype, "f32", "f32"]


def test_arithmetic_on_weights_comes_before_their_cast(dtype):
    def body(o, x):
        large, small = (o.weight(np.full((4, 4), n, np.float32)) for n in (1e7, 1e-7))
        return o.matmul(x, o.mul(large, small))

    assert narrowed(dtype, body, "4x4xf32").dtypes("matmul") == [dtype]


@pytest.mark.parametrize("name", ["mul", "div"])
@pytest.mark.parametrize(("factor", "is_exact"), [(1 / 6, False), (6, True)])
def test_a_literal_factor_is_never_rounded(dtype, name, factor, is_exact):
    def body(o, x):
        return linear(o, getattr(o, name)(o.tanh(linear(o, x)), factor))

    outcome = narrowed(dtype, body, "4x4xf32")
    assert outcome.dtypes(name) == [dtype if is_exact else "f32"]
    assert outcome.dtypes("matmul") == [dtype, dtype]


def test_other_types_stay(dtype):
    outcome = narrowed(dtype, lambda o, x, n: [o.tanh(x), o.neg(n)], "4xf64", "4xi32")
    assert outcome.names == ["tanh", "neg"]


def test_ops_with_several_results(dtype):
    def body(o, x):
        x, scale = linear(o, x), o.weight("4xf32")
        y, mean, inverse = table.build("hip.layer_norm", o.context, [x, scale], results=3)
        inputs = [x, y, scale, o.weight("4xf32")]
        both = table.build("hip.skip_rms_norm", o.context, inputs, results=2, epsilon=1e-5)
        return *both, o.mul(o.sub(x, mean), inverse), o.reshape(mean, [4])

    outcome = narrowed(dtype, body, "4x4xf32")
    assert outcome.dtypes("layer_norm") == outcome.dtypes("skip_rms_norm") == [dtype]


def inverted(o, kept, number):
    return o.mul(o.sub(1, o.cast(kept, DType.F32)), number)


ADDITIVE = ((1 - KEPT) * LOWEST).astype(np.float32)
MASKINGS = {
    "product": (KEPT, lambda o, s, m: o.add(s, inverted(o, m, LOWEST))),
    "product of booleans": (KEPT != 0, lambda o, s, m: o.add(s, inverted(o, m, -1e9))),
    "ten thousand": (KEPT != 0, lambda o, s, m: o.add(s, inverted(o, m, -1e4))),
    "two masks": (KEPT, lambda o, s, m: o.add(s, o.add(*[inverted(o, m, -6e4)] * 2))),
    "where": (KEPT != 0, lambda o, s, m: o.where(m, s, LOWEST)),
    "clamped": (KEPT, lambda o, s, m: o.max(o.add(o.add(s, ADDITIVE), ADDITIVE), LOWEST)),
    "large constant": (
        KEPT,
        lambda o, s, m: o.add(s, o.slice(o.literal(np.tile(ADDITIVE, (100, 1))), 0, 0, 4)),
    ),
    "input": (ADDITIVE, lambda o, s, m: o.add(s, m)),
    "parameter": (KEPT, lambda o, s, m: o.add(s, o.weight(ADDITIVE))),
}


@pytest.mark.parametrize("case", MASKINGS)
def test_attention_masks(dtype, case):
    mask, apply = MASKINGS[case]

    def body(o, x, mask):
        return linear(o, o.softmax(apply(o, linear(o, x), mask)))

    outcome = narrowed(dtype, body, "4x4xf32", mask)
    assert np.isfinite(outcome.after[0]).all()
    assert outcome.dtypes("matmul") == [dtype] * 2


def test_an_input_mask_as_the_addend_of_a_gemm(dtype):
    def body(o, x, mask):
        return o.softmax(o.gemm(x, o.weight("4x4xf32"), mask))

    assert np.isfinite(narrowed(dtype, body, "4x4xf32", ADDITIVE).after[0]).all()


def mean_pool(o, x, kept):
    kept = o.cast(kept, DType.F32)
    return o.div(o.mul(x, kept), o.max(o.reduce_sum(kept, [1]), 1e-9))


def length(o, x):
    return o.sqrt(o.add(o.reduce_sum(o.mul(x, x), [1]), 1e-12))


STRETCHES = {
    "clamped divisor": mean_pool,
    "epsilon": lambda o, x, m: o.div(y := o.mul(x, o.cast(m, DType.F32)), length(o, y)),
    "logarithm": lambda o, x, m: o.log(o.add(o.max(x, 0), 1e-10)),
    "sum of squares": lambda o, x, m: o.div(x, length(o, o.mul(x, 1000))),
    "exponential": lambda o, x, m: o.log(o.add(o.exp(o.mul(x, 20)), 1)),
    "huge factor": lambda o, x, m: o.div(linear(o, o.mul(x, 1e8)), 1e8),
    "tiny factor": lambda o, x, m: o.mul(linear(o, o.mul(x, 1e-9)), 1e9),
    "two large factors": lambda o, x, m: o.tanh(o.div(o.div(o.mul(o.mul(x, 1e3), 1e3), 1e3), 1e3)),
    "two small factors": lambda o, x, m: o.mul(o.mul(o.mul(o.mul(x, 1e-4), 1e-4), 1e4), 1e4),
    "distant clamp": lambda o, x, m: o.max(o.min(x, 1e9), -1e9),
}


@pytest.mark.parametrize("case", STRETCHES)
def test_stretches_that_need_f32(dtype, case):
    def body(o, x, kept):
        return o.tanh(linear(o, STRETCHES[case](o, linear(o, x), kept)))

    outcome = narrowed(dtype, body, "4x4xf32", KEPT)
    assert outcome.dtypes("matmul")[0] == dtype


@pytest.mark.parametrize("case", ["clamped divisor", "epsilon", "sum of squares", "distant clamp"])
def test_a_stretch_ends_at_the_next_contraction(case):
    def body(o, x, kept):
        return linear(o, STRETCHES[case](o, linear(o, x), kept))

    assert narrowed("f16", body, "4x4xf32", KEPT).dtypes("matmul") == ["f16"] * 2


@pytest.mark.parametrize("outer", ["mul", "matmul"])
@pytest.mark.parametrize("positions", [np.int64, np.float32])
def test_rotary_positions(dtype, outer, positions):
    def body(o, x, position):
        angle = getattr(o, outer)(o.cast(position, DType.F32), o.weight("1x4xf32"))
        return linear(o, o.mul(x, o.cos(angle)))

    outcome = narrowed(dtype, body, "4x4xf32", np.array([[1], [2049], [4099], [70001]], positions))
    assert outcome.dtypes("matmul")[-1] == dtype


def test_indices_and_comparisons_of_inputs_are_exact(dtype):
    def body(o, x):
        index = o.op("hip.cast", o.mul(x, 3), to=7, result=TensorType((3,), DType.I64))
        return index, o.less(x, 2049.5), o.argmax(x)

    narrowed(dtype, body, np.array([2049, 2049.25, 2049.75], np.float32))


def test_an_unknown_type_is_refused():
    with pytest.raises(Error, match="'f16' or 'bf16', not 'f8'"):
        Narrow("f8")


def test_a_phase_is_summed_from_frequencies_in_f32(dtype):
    outcome = narrowed(dtype, lambda o, x: o.sin(o.scan(o.mul(x, 0.1))), "500xf32")
    assert outcome.names == ["mul", "scan", "sin"]
