"""Convolutions whose input stays in LDS for all of their taps."""

import numpy as np
import pytest
from support.checked import checked, conv, counters, only_kernel, relu
from support.graphs import graph
from support.symbolic import symbol, symbolic_graph

import rocfuse
from rocfuse import mlir
from rocfuse.checking.check import check
from rocfuse.dialects import constants, dispatch, perf_config
from rocfuse.mlir import ir
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep


def filters(*shape):
    array = np.random.default_rng(0).integers(-2, 3, shape).astype(np.float16)
    return constants.create(array, "w")


def configured(y, keys):
    config = f"contract:v1:numWaves=2,numStages=2,{keys}"
    y.owner.attributes[dispatch.PERF_CONFIG] = ir.StringAttr.get(config)
    return y


def channels_last(b, x, w, keys=None, **options):
    rank = mlir.type_of(x).rank
    x = b.transpose(x, (0, rank - 1, *range(1, rank - 1)))
    y = conv(b, x, filters(*w), **options)
    return b.transpose(relu(b, configured(y, keys) if keys else y), (0, *range(2, rank), 1))


@pytest.mark.parametrize(
    ("arch", "x", "w", "options", "keys"),
    [
        ("gfx942", "2x7x11x40", (24, 40, 3, 3), {"pad": 1}, "kPerBlock=48,patchChannels=16"),
        ("gfx950", "1x9x19x24", (16, 24, 3, 2), {"stride": 2, "pad": 1}, "kPerBlock=64"),
        ("gfx1151", "1x3x5x9x16", (8, 16, 2, 3, 3), {"pad": 1}, "splitKFactor=2,fixupKernel=1"),
        ("gfx1201", "1x9x9x12", (16, 6, 3, 3), {"group": 2, "dilation": 2}, "kPerBlock=80"),
        ("sm_90", "1x13x17x3", (16, 3, 5, 5), {"stride": 2, "pad": 2}, "kPerBlock=64"),
        ("gfx942", "1x6x23x2", (8, 1, 2, 3), {"stride": 3, "dilation": 2, "group": 2}, "kpack=1"),
    ],
)
def test_windows(arch, x, w, options, keys):
    keys = f"patchWidth=8,{keys}"
    checked(graph(lambda b, x: channels_last(b, x, w, keys, **options), f"{x}xf16"), arch)


def test_a_transposed_convolution_of_a_concat_with_a_prologue():
    def body(b, x, y):
        image = b.concat([x, b.op("hip.neg", y)], 1)
        window = {"kernel_shape": (4, 2), "strides": (2, 1), "pads": (1, 0, 1, 0)}
        rest = {"dilations": (1, 1), "output_padding": (1, 0), "group": 1}
        result = b.op("hip.conv_transpose", image, filters(24, 8, 4, 2), None, **window, **rest)
        return configured(result, "patchWidth=8,patchChannels=16")

    checked(graph(body, "1x8x5x9xf16", "1x16x5x9xf16"), "gfx1201")


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_an_infinity_reaches_only_the_windows_that_hold_it(arch):
    """Two taps share a vector, so the slice has a fourth tap in each line, and ends in padding."""

    def body(b, x):
        w = constants.create(np.ones((4, 3, 3, 3), np.float16), "w")
        return configured(conv(b, x, w), "patchWidth=8,kPerBlock=64")

    x = np.ones((1, 3, 8, 12), np.float16)
    x[0, 1, 4, 6] = np.inf
    wanted = np.full((1, 4, 6, 10), 27, np.float16)
    wanted[..., 2:5, 4:7] = np.inf
    [result] = rocfuse.compile(graph(body, x), arch).run([x], device="sim")
    np.testing.assert_array_equal(result, wanted)


def test_dynamic_extents():
    def body(b, x):
        return channels_last(b, x, (16, 16, 3, 3), "patchWidth=8,kPerBlock=48", pad=1)

    sizes = {name: symbol(name, 9, least=1, most=64) for name in "nhw"}
    program = rocfuse.compile(symbolic_graph(body, "n, h, w, 16: f16", **sizes), "gfx1151")
    for shape in ((1, 1, 1, 16), (2, 5, 11, 16)):
        results = check(program, [np.random.default_rng(0).random(shape).astype(np.float16)])
        assert results and all(x.passed for x in results)


def test_a_thin_layer_loads_each_pixel_about_once_by_default():
    module = graph(lambda b, x: channels_last(b, x, (32, 32, 3, 3), pad=1), "1x96x96x32xf16")
    program = rocfuse.compile(module, "gfx1151")
    kernel, [counts] = only_kernel(program), counters(program)
    assert perf_config.parse(kernel.perf_config).patch_width
    assert counts.arguments[0].bytes_read < 3 * 96 * 96 * 32 * 2
    assert counts.bank_conflict_cycles < counts.lds_accesses / 4, "only writes may conflict"
    assert kernel.resources.scratch_bytes == 0


def test_a_stem_takes_its_cast_since_a_patch_repeats_it_little():
    def body(b, x):
        return conv(b, b.cast(x, DType.F16), filters(16, 3, 7, 7), stride=2, pad=3)

    kernel = only_kernel(rocfuse.compile(graph(body, "32x3x224x224xf32"), "gfx942"))
    assert perf_config.parse(kernel.perf_config).patch_width


@pytest.mark.parametrize(
    ("arch", "x", "w", "keys", "complaint"),
    [
        ("gfx942", "1x9x9x8", (8, 8, 3, 3), "patchWidth=5", "must divide mPerBlock"),
        ("gfx942", "1x9x8", (8, 8, 3), "patchWidth=16", "equal it for a 1-D"),
        ("gfx942", "1x9x9x8", (8, 8, 3, 3), "patchWidth=8,patchChannels=4", "a multiple of 8"),
        ("gfx90a", "1x9x9x8", (8, 8, 3, 3), "patchWidth=8", "not available for f16 on gfx90a"),
        ("gfx942", "1x9x9x512", (8, 512, 7, 7), "patchWidth=8", "bytes of LDS"),
    ],
)
def test_refusals(arch, x, w, keys, complaint):
    with pytest.raises(rocfuse.Error, match=complaint):
        rocfuse.compile(graph(lambda b, x: channels_last(b, x, w, keys), f"{x}xf16"), arch)


def test_a_matmul_has_no_patch():
    module = graph(lambda b, x: configured(b.op("hip.matmul", x, x), "patchWidth=8"), "32x32xf16")
    with pytest.raises(rocfuse.Error, match="patchWidth needs a convolution"):
        rocfuse.compile(module, "gfx942")
