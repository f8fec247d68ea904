"""Depthwise convolutions and pools: right, and the same bits under every config."""

import math

import numpy as np
import pytest
from support.checked import checked, counters, only_kernel, relu, with_config
from support.graphs import graph, main_graph
from support.plans import legal
from support.symbolic import symbol, symbolic_graph

import rocfuse
from rocfuse.checking.inputs import random_inputs
from rocfuse.dialects import constants, dispatch
from rocfuse.dialects.ops.windows import AVERAGE, MAX
from rocfuse.mlir import ir, type_of
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep


def window(taps, stride=1, dilation=1):
    pads = tuple(dilation * (n // 2) for n in taps) * 2
    strides, dilations = (stride,) * len(taps), (dilation,) * len(taps)
    return {"kernel_shape": taps, "strides": strides, "pads": pads, "dilations": dilations}


def conv(filters, name="hip.conv", **options):
    def body(b, x):
        x_type, more = type_of(x), window(filters[2:], **options)
        numbers = np.random.default_rng(0).standard_normal(filters) * 9
        w = constants.create(numbers.astype(x_type.dtype.numpy), "w")
        if name == "hip.conv_transpose":
            more["output_padding"] = (0,) * len(filters[2:])
        if x_type.dtype is DType.I8:
            padding = b.scalar(-7, DType.I8)
            return b.op("rocfuse.quantized_conv", x, w, padding, group=filters[0], **more)
        groups = x_type.shape[1] // (1 if name == "hip.conv_transpose" else filters[1])
        return b.op(name, x, w, group=groups, **more)

    return body


def pool(mode, taps, **options):
    attributes = {"pool_mode": mode, "ceil_mode": 1, "storage_order": 0, **window(taps, **options)}
    return lambda b, x: b.op("hip.pool", x, **attributes)


def channels_last(body, reads=True, writes=True):
    def turned(b, x):
        rank = type_of(x).rank
        y = body(b, b.transpose(x, (0, rank - 1, *range(1, rank - 1))) if reads else x)
        return b.transpose(y, (0, *range(2, rank), 1)) if writes else y

    return turned


def after_a_sum(b, x):
    """The padding is zero, and not the sum of zero and one."""
    return relu(b, conv((8, 1, 3, 3))(b, b.op("hip.add", x, b.scalar(1, DType.F16))))


def beside_its_input(b, x):
    return b.concat([x, pool(MAX, (5, 5))(b, x)], 1)


CASES = {
    "7x7": (channels_last(conv((12, 1, 7, 7))), "1x7x9x12xf16", "gfx942"),
    "channels-first": (conv((3, 1, 5, 5), stride=2), "2x3x9x16xf16", "sm_90"),
    "halo": (conv((2, 1, 1, 7)), "1x2x2x12xf16", "gfx942"),
    "odd": (conv((5, 1, 3, 3), dilation=2), "1x5x7x9xbf16", "gfx1151"),
    "multiplier": (channels_last(conv((8, 1, 3, 3))), "1x6x7x4xf32", "gfx1201"),
    "grouped": (channels_last(conv((8, 4, 3, 3))), "1x5x6x8xf16", "gfx1151"),
    "turned-in": (channels_last(conv((8, 1, 13)), writes=False), "2x20x8xf16", "gfx950"),
    "turned-out": (channels_last(conv((8, 1, 5, 1)), reads=False), "1x8x12x1xf16", "gfx942"),
    "3d": (channels_last(conv((4, 1, 3, 3, 3), stride=2)), "1x4x5x7x4xf16", "gfx1100"),
    "int8": (channels_last(conv((8, 1, 3, 3))), "1x5x6x8xi8", "gfx942"),
    "transposed": (conv((4, 1, 3, 4), "hip.conv_transpose", stride=2), "1x4x4x8xf16", "sm_90"),
    "producer": (after_a_sum, "1x8x5x8xf16", "gfx90a"),
    "average": (channels_last(pool(AVERAGE, (3, 3), stride=2)), "1x8x10x8xf16", "gfx1151"),
    "concat": (beside_its_input, "1x4x6x8xf16", "gfx942"),
}
RAGGED = "window:v1:vector=4,rows=2,columns=4,lanes=2,unroll=5,numWaves=1"


def run(program):
    return program.run(random_inputs(program.inputs), "sim")[0].tobytes()


@pytest.mark.parametrize("name", CASES)
def test_the_default_is_right_and_every_config_gives_its_bits(name):
    body, x, arch = CASES[name]
    default = checked(graph(body, x), arch)
    assert only_kernel(default).perf_config.startswith("window:")
    assert only_kernel(default).resources.scratch_bytes == 0
    for config in (RAGGED, "elem:v1:256,1,4,1,0"):
        other = rocfuse.compile(with_config(graph(body, x), config, arch), arch=arch)
        assert run(other) == run(default)


def test_dynamic_dimensions_give_the_bits_of_fixed_ones():
    body = channels_last(conv((4, 1, 3, 3), stride=2))
    n, w = symbol("n", 2, 1, 8), symbol("w", 9, 1, 64)
    module = with_config(symbolic_graph(body, "n, 5, w, 4: f16", n=n, w=w), RAGGED, "gfx942")
    dynamic = rocfuse.compile(module, arch="gfx942")
    for x in ("1x5x1x4xf16", "3x5x19x4xf16"):
        fixed = rocfuse.compile(graph(body, x), arch="gfx942")
        assert dynamic.run(random_inputs(fixed.inputs), "sim")[0].tobytes() == run(fixed)


@pytest.mark.parametrize(
    ("turn", "x", "config", "loads"),
    [
        (channels_last, "1x16x16x8xf16", "vector=8,rows=2,columns=2", 4 * 4),
        (lambda body: body, "1x8x16x16xf16", "rows=1,columns=8", 3 * 3),
    ],
    ids=["channels-last", "channels-first"],
)
def test_neighbours_share_their_loads_which_are_vectors(turn, x, config, loads):
    module = with_config(
        graph(turn(pool(MAX, (3, 3))), x), f"window:v1:{config},unroll=9", "gfx942"
    )
    program = rocfuse.compile(module, arch="gfx942")
    assert only_kernel(program).target_ir.count('load"') == loads
    assert counters(program)[0].arguments[1].bytes_written == 16 * 16 * 8 * 2


def test_a_short_sum_is_a_loop_if_its_weights_would_not_fit_in_registers():
    """A block has all 16 phases, each with its own 12 weights."""

    def body(b, x, w):
        more = window((4, 4), stride=4) | {"output_padding": (0, 0)}
        return b.op("hip.conv_transpose", x, w, group=1, **more)

    kernel = only_kernel(checked(graph(body, "1x12x4x4xf32", "12x1x4x4xf32")))
    assert kernel.perf_config.startswith("window:")


def test_a_pool_that_is_broadcast_widely_stays_elementwise():
    def body(b, x, y):
        return b.op("hip.add", pool(MAX, (3, 3))(b, x), y)

    program = checked(graph(body, "1x4x4x4xf32", "16x4x4x4xf32"))
    assert only_kernel(program).perf_config.startswith("elem:")


@pytest.mark.parametrize(
    ("body", "config", "cause"),
    [
        (lambda b, x: b.op("hip.neg", x), "window:v1:", "needs one convolution or pool"),
        (pool(MAX, (9, 9)), "window:v1:vector=8,columns=16,unroll=81", "the most is 4096"),
    ],
)
def test_an_unsuitable_config_is_refused(body, config, cause):
    with pytest.raises(rocfuse.Error, match=cause):
        rocfuse.compile(with_config(graph(body, "1x8x16x16xf16"), config, "gfx942"))


def normed(channels, axis=3, shares_sums=False):
    def body(b, x):
        y = channels_last(conv((channels, 1, 3, 3)))(b, x)
        scale = np.linspace(1, 2, math.prod(type_of(y).shape[axis:]), dtype=np.float32)
        scale = constants.create(scale.reshape(type_of(y).shape[axis:]), "scale")
        z = b.op("hip.layer_norm", b.op("hip.add", y, x), scale, axis=axis, epsilon=1e-6)
        return (z, y) if shares_sums else z

    return body


@pytest.mark.parametrize(
    ("arch", "shape", "config"),
    [
        ("gfx942", "2x3x5x24", "normed:v1:vector=4,rows=2,columns=3,unroll=3,numWaves=1"),
        ("gfx1151", "1x3x1x768", "normed:v1:vector=8,rows=1,columns=2,unroll=9,numWaves=8"),
    ],
)
def test_a_norm_over_channels_joins_its_convolution_and_keeps_its_bits(arch, shape, config):
    def module():
        return graph(normed(int(shape.split("x")[-1])), f"{shape}xf16")

    fused = checked(module(), arch)
    assert only_kernel(fused).perf_config.startswith("normed:")
    assert run(fused) == run(rocfuse.compile(module(), arch=arch, fusion="none"))
    assert run(fused) == run(rocfuse.compile(with_config(module(), config, arch), arch=arch))


@pytest.mark.parametrize("options", [{"axis": 2}, {"shares_sums": True}], ids=str)
def test_a_norm_stays_apart_if_it_spans_pixels_or_is_not_the_only_reader(options):
    program = rocfuse.compile(graph(normed(16, **options), "1x4x4x16xf16"))
    assert len(program.manifest.launches) == 2


@pytest.mark.parametrize(
    ("config", "cause"),
    [("elem:v1:256,1,4,1,0", "needs 'normed:v1:'"), ("normed:v1:numWaves=1", "at least 96")],
)
def test_a_normed_convolution_refuses_configs_that_cannot_share_rows(config, cause):
    with pytest.raises(rocfuse.Error, match=cause):
        rocfuse.compile(with_config(graph(normed(96), "1x4x4x96xf16"), config, "gfx942"))


@pytest.mark.parametrize(
    ("name", "config", "kernels"),
    [
        ("hip.layer_norm", "reduce:v1:lanes=16", 4),
        ("hip.conv", "elem:v1:256,1,4,1,0", 4),
        ("hip.conv", "normed:v1:", 2),
    ],
)
def test_a_given_config_decides_whether_a_norm_joins_in_every_layer(name, config, kernels):
    module = graph(lambda b, x: normed(16)(b, normed(16)(b, x)), "1x4x4x16xf16")
    for op in main_graph(module).regions[0].blocks[0].operations:
        if op.operation.name == name:
            op.attributes[dispatch.PERF_CONFIG] = ir.StringAttr.get(config, module.context)
    assert len(legal(module).ops) == kernels


def test_a_norm_stays_apart_from_a_convolution_of_a_channels_first_input():
    def body(b, x):
        y = channels_last(conv((16, 1, 3, 3)), reads=False)(b, relu(b, x))
        scale = constants.create(np.ones(16, np.float32), "scale")
        return b.op("hip.layer_norm", y, scale, axis=3, epsilon=1e-6)

    assert len(legal(graph(body, "1x16x4x4xf16")).ops) == 2
