"""What the graph planner fuses, kernel by kernel. Every plan is also checked for legality."""

import pytest
from support.checked import checked, conv, relu
from support.graphs import graph
from support.plans import foreign, legal

from rocfuse import mlir
from rocfuse.checking.selftest.op_cases import strided_slice
from rocfuse.passes.fusion.plan import Reason
from rocfuse.types.datatypes import DType

X, W, ROW = "32x64xf16", "64x64xf16", "64xf16"
IMAGE, FILTERS = "1x8x6x6xf16", "8x8x3x3xf16"


class Ops:
    """A builder on which `o.add(x, y)` makes a `hip.add`."""

    def __init__(self, builder):
        self.builder = builder

    def __getattr__(self, name):
        if hasattr(self.builder, name):
            return getattr(self.builder, name)
        return lambda *inputs, **attributes: self.op(f"hip.{name}", *inputs, **attributes)

    def fold(self, kind, x, axis=1):
        return self.op(f"hip.reduce_{kind}", x, self.integers([axis]))

    def softmax(self, x):
        return self.op("rocfuse.softmax", x, axis=-1)

    def flip(self, x):
        return self.transpose(x, (1, 0))

    def padded(self, x, *widths):
        return self.pad(x, self.integers(widths))

    def max_pool(self, x):
        slides = {"kernel_shape": (2, 2), "strides": (2, 2), "pads": (0,) * 4, "dilations": (1, 1)}
        return self.pool(x, pool_mode=1, storage_order=0, ceil_mode=0, **slides)


def module_of(body, *inputs):
    return graph(lambda b, *arguments: body(Ops(b), *arguments), *inputs)


def plan(body, *inputs, arch="gfx942"):
    return legal(module_of(body, *inputs), arch)


def swish(o, x):
    return o.mul(x, o.sigmoid(x))


def backward_step(o, a, b, e):
    """(A B) * act'(E)."""
    t = o.tanh(e)
    return o.mul(o.matmul(a, b), o.sub(o.scalar(1, DType.F16), o.mul(t, t)))


def spelled_out_softmax(o, x):
    weights = o.exp(o.sub(x, o.fold("max", x)))
    return o.div(weights, o.fold("sum", weights))


def mean_and_variance(o, x):
    deviation = o.sub(x, mean := o.fold("mean", x))
    return mean, o.fold("mean", o.mul(deviation, deviation))


def inserted(o, *parts):
    whole = mlir.create("tensor.empty", (), o.concat(parts, 1).type)
    for n, part in enumerate(parts):
        whole = strided_slice("tensor.insert_slice", [part, whole], (0, 64 * n), (32, 64), (1, 1))
    return whole


def rotated(o, x):
    return o.concat([o.neg(o.slice(x, 1, 32, 64)), o.slice(x, 1, 0, 32)], 1)


# The body, its inputs, and each kernel's ops.
# fmt: off
CASES = {
    "a DAG after a conv": (
        lambda o, x, w: swish(o, conv(o, x, w)), [IMAGE, FILTERS], ["conv sigmoid mul"]),
    "several outputs": (
        lambda o, x: (e := o.exp(x), o.neg(e), o.abs(e)), [X], ["exp neg abs"]),
    "independent ops of one size": (
        lambda o, x, y: (o.exp(x), o.neg(y)), [X, X], ["exp neg"]),
    "the product and its activation": (
        lambda o, x, w: (o.flip(o.cast(y := o.matmul(x, w), DType.F32)), o.gelu(y)), [X, W],
        ["matmul cast transpose gelu"]),
    "an epilogue reads a tensor": (backward_step, [X, W, X], ["tanh matmul mul sub mul"]),
    "and stores what it makes of it": (
        lambda o, x, w, e: (t := o.tanh(e), o.mul(o.matmul(x, w), t)), [X, W, X],
        ["tanh matmul mul"]),
    "prologues": (
        lambda o, x, w: o.matmul(o.cast(x, DType.F16), o.neg(w)), ["32x64xf32", W],
        ["cast neg matmul"]),
    "a pad before a conv": (
        lambda o, x, w: conv(o, o.padded(conv(o, x, w), 0, 0, 1, 1, 0, 0, 1, 1), w),
        [IMAGE, FILTERS], ["conv", "pad conv"]),
    "views before a product": (
        lambda o, x, w: o.matmul(o.slice(o.flip(o.concat([x, x], 0)), 0, 0, 64, 2), w), [X, W],
        ["concat transpose slice matmul"]),
    "a gather before a norm": (
        lambda o, table, at, g: o.layer_norm(o.gather(table, at), g, g), [W, "5xi64", ROW],
        ["gather layer_norm"]),
    "a gather before a product": (
        lambda o, table, at: o.matmul(o.gather(table, at), table), [W, "5xi32"], ["gather matmul"]),
    "a product, split and returned": (
        lambda o, x, w: [o.slice(y, 1, n, 64, 2) for y in [o.matmul(x, w)] for n in (0, 1)],
        [X, W], ["matmul slice slice"]),
    "a product, broadcast": (
        lambda o, x, w: o.expand(o.matmul(x, w), (3, 32, 64)), [X, W], ["matmul expand"]),
    "a product, padded": (
        lambda o, x, w: o.padded(o.matmul(x, w), 1, 0, 2, 3), [X, W], ["matmul pad"]),
    "two products, joined": (
        lambda o, x, y, w, v: o.concat([o.matmul(x, w), o.matmul(y, v)], 1),
        [X, X, "64x24xf16", W], ["matmul", "matmul concat"]),
    "two products, inserted": (
        lambda o, x, y, w: inserted(o, o.matmul(x, w), o.matmul(y, w)), [X, X, W],
        ["matmul", "matmul insert_slice insert_slice"]),
    "a softmax, joined": (
        lambda o, x, y: o.concat([y, o.softmax(x)], 1), [X, "32x3xf16"], ["softmax concat"]),
    "a rotary embedding": (
        lambda o, x, c: o.add(o.mul(x, c), rotated(o, x)), [X, ROW],
        ["mul slice neg slice concat add"]),
    "booleans in ui8": (
        lambda o, x, y: o.where(o.cast(o.cast(o.less(x, y), DType.UI8), DType.I1), x, y), [X, X],
        ["less cast cast where"]),
    "rank 0": (lambda o, x, y: swish(o, o.add(x, y)), ["f32", "f32"], ["add sigmoid mul"]),
    "f64": (
        lambda o, x: swish(o, o.matmul(x, x)), ["16x16xf64"], ["matmul sigmoid mul"]),
    "unsigned": (
        lambda o, x, y: o.fold("max", o.div(o.add(x, y), y)), ["4x64xui32"] * 2, ["add div max"]),
    "a residual, also returned, and its norm": (
        lambda o, x, y, g: (s := o.add(x, y), o.layer_norm(s, g, g)), [X, X, ROW],
        ["add layer_norm"]),
    "a residual that is added again": (
        lambda o, x, y, g: (s := o.add(x, y), o.add(s, o.layer_norm(s, g, g))), [X, X, ROW],
        ["add layer_norm add"]),
    "mean and variance": (mean_and_variance, [X], ["mean sub mul mean"]),
    "two reductions of one value": (
        lambda o, x: (e := o.exp(x), o.fold("min", e), o.fold("max", e)), [X], ["exp min max"]),
    "products and their sum": (
        lambda o, x, y: (p := o.mul(x, y), o.fold("sum", p)), [X, X], ["mul sum"]),
    "a sum of columns": (
        lambda o, x, y: (p := o.mul(x, y), o.sqrt(o.fold("sum", p, 0))), [X, X], ["mul sum sqrt"]),
    "a softmax, spelled out": (spelled_out_softmax, [X], ["max sub exp sum div"]),
    "short rows": (spelled_out_softmax, ["64x4xf32"], ["max sub exp sum div"]),
    "a depthwise conv with two results": (
        lambda o, x, w: (y := conv(o, x, w, group=8), o.transpose(relu(o, y), (0, 2, 3, 1))),
        [IMAGE, "8x1x3x3xf16"], ["conv max transpose"]),
}
# fmt: on


@pytest.mark.parametrize("case", CASES)
def test_kernels(case):
    body, inputs, kernels = CASES[case]
    assert plan(body, *inputs).ops == kernels


@pytest.mark.parametrize(
    "case",
    [
        "the product and its activation",
        "and stores what it makes of it",
        "a product, split and returned",
        "a product, padded",
        "two products, joined",
        "two products, inserted",
        "a softmax, joined",
        "a residual that is added again",
        "mean and variance",
    ],
)
def test_kernels_with_several_places_compute_the_right_values(case):
    body, inputs, kernels = CASES[case]
    assert len(checked(module_of(body, *inputs)).report()["launches"]) == len(kernels)


def two_products_of(producer):
    return lambda o, x, w, v: [o.matmul(y, b) for y in [producer(o, x)] for b in (w, v)]


def test_a_cheap_producer_is_computed_again_and_a_costly_one_is_not():
    types = ["1024x1024xf16"] * 3
    assert plan(two_products_of(Ops.flip), *types).ops == ["transpose matmul"] * 2
    assert plan(two_products_of(lambda o, x: o.neg(x)), X, W, W).ops == ["neg matmul"] * 2
    found = plan(two_products_of(lambda o, x: o.gelu(x)), *types)
    assert found.ops == ["gelu", "matmul", "matmul"]
    assert found.reasons == {("gelu", "matmul"): Reason.SLOWER}


def test_the_choice_depends_on_the_target():
    """A launch is worth far more arithmetic on an MI300X than on a laptop."""

    def body(o, x, w):
        return o.matmul(o.gelu(x), w)

    types = "512x512xf16", "512x128xf16"
    assert plan(body, *types, arch="gfx942").ops == ["gelu matmul"]
    assert plan(body, *types, arch="gfx1151").ops == ["gelu", "matmul"]


def test_an_epilogue_stops_at_an_unknown_op_and_keeps_the_rest():
    def body(o, x, w):
        y = swish(o, o.matmul(x, w))
        return o.add(o.exp(foreign(y)), y)

    found = plan(body, X, W)
    assert found.ops == ["matmul sigmoid mul", "exp add"]
    assert found.reasons == {
        ("mul", "identity"): Reason.UNSUPPORTED,
        ("identity", "exp"): Reason.UNSUPPORTED,
        ("mul", "add"): Reason.LATER_CORE,
    }


def test_a_value_is_stored_before_the_unknown_op_that_reads_it():
    found = plan(lambda o, x: o.add(e := o.exp(x), foreign(o.reshape(e, (1, 32, 64)))), X)
    assert found.ops == ["exp", "add"]
    assert found.reasons["exp", "add"] is Reason.STORED_ANYWAY


# The body, its inputs, an edge, and why that is not fused.
# fmt: off
APART = {
    "two products": (
        lambda o, x, w: o.matmul(o.neg(o.matmul(x, w)), w), [X, W], ("neg", "matmul"),
        Reason.TWO_CORES),
    "a view between two products": (
        lambda o, x, w: o.matmul(o.flip(o.matmul(x, w)), x), [X, W], ("matmul", "transpose"),
        Reason.TWO_CORES),
    "a window before a conv": (
        lambda o, x, w: conv(o, o.max_pool(x), w), [IMAGE, FILTERS], ("pool", "conv"),
        Reason.TWO_CORES),
    "a window after a conv": (
        lambda o, x, w: o.max_pool(conv(o, x, w)), [IMAGE, FILTERS], ("conv", "pool"),
        Reason.OTHER_PLACES),
    "a product plus its transpose": (
        lambda o, w: o.add(y := o.matmul(w, w), o.flip(y)), [W], ("matmul", "add"),
        Reason.OTHER_PLACES),
    "rows, then columns": (
        lambda o, x: o.fold("sum", o.softmax(x), 0), [X], ("softmax", "sum"), Reason.OTHER_ROWS),
    "a way round": (
        lambda o, x, w, at: o.add(y := o.matmul(x, w), o.gather(y, at)), [X, W, "32xi64"],
        ("matmul", "add"), Reason.CYCLE),
    "few sums, many copies": (
        lambda o, x, y: o.add(o.fold("sum", x), y), ["1x64xf32", "1024x1024xf32"], ("sum", "add"),
        Reason.SLOWER),
    "a returned reshape": (
        lambda o, x: o.reshape(o.exp(x), (2048,)), [X], ("exp", "collapse_shape"), Reason.ALIAS),
}
# fmt: on


@pytest.mark.parametrize("case", APART)
def test_reasons(case):
    body, inputs, edge, reason = APART[case]
    assert plan(body, *inputs).reasons[edge] is reason


def test_a_reshape_is_never_stored_beside_its_input():
    def body(o, x, w):
        flat = o.reshape(y := o.matmul(x, w), (2048,))
        return o.exp(flat), o.softmax(flat), o.softmax(y)

    assert len(plan(body, X, W).kernels[0].outputs) == 2


def test_the_reason_reaches_back_through_reshapes_that_both_kernels_have():
    def body(o, x, w):
        flat = o.reshape(o.reshape(o.matmul(x, w), (2, 16, 64)), (2048,))
        return o.exp(flat), o.softmax(flat)

    assert plan(body, X, W).reasons == {("matmul", "expand_shape"): Reason.TWO_CORES}


@pytest.mark.parametrize("rows", [32, 512])
def test_siblings_whose_weights_are_inputs_merge_if_the_product_is_short(rows):
    def body(o, x, *weights):
        return [o.add(o.matmul(x, w), bias) for w, bias in zip(weights[:3], weights[3:])]

    program = checked(module_of(body, f"{rows}x64xf16", W, W, W, ROW, ROW, ROW))
    assert len(program.report()["launches"]) == (1 if rows == 32 else 3)
