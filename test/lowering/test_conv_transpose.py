import numpy as np
import pytest
from support.checked import checked, conv, counters, only_kernel, relu, with_config
from support.graphs import graph

import rocfuse
from rocfuse import mlir
from rocfuse.dialects import constants, dispatch
from rocfuse.passes.hip_fuse_rocmlir import HipFuseRocmlir


def upsample(b, x, w, bias=None, stride=2, pad=0, dilation=1, extra=0, **others):
    taps = mlir.type_of(w).shape[2:]
    attributes = {
        "kernel_shape": taps,
        "strides": (stride,) * len(taps),
        "pads": (pad,) * 2 * len(taps),
        "dilations": (dilation,) * len(taps),
        "output_padding": (extra,) * len(taps),
        "group": 1,
    }
    return b.op("hip.conv_transpose", x, w, bias, **attributes | others)


def weights(*shape):
    array = np.random.default_rng(0).standard_normal(shape).astype(np.float16)
    return constants.create(array, f"w{shape}")


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
def test_ragged_phases_take_an_epilogue(arch):
    def body(b, x, w, bias, skip):
        y = relu(b, b.op("hip.add", upsample(b, x, w, bias, pad=1), skip))
        return b.op("hip.neg", b.transpose(b.reshape(y, [2, 20, 9 * 11]), [0, 2, 1]))

    module = graph(body, "2x8x5x6xf16", "8x20x3x3xf16", "20xf16", "2x20x9x11xf16")
    assert only_kernel(checked(module, arch)).kind == "contraction"


def test_the_zeros_between_inputs_are_not_multiplied():
    """Four phases of 2x2 taps cost what four plain convolutions with 2x2 taps do."""
    config = "gemm:mPerBlock=64,nPerBlock=16,kPerBlock=16"
    transposed = graph(lambda b, x, w: upsample(b, x, w, pad=1), "1x16x8x8xf16", "16x16x4x4xf16")
    plain = graph(conv, "1x16x9x9xf16", "16x16x2x2xf16")
    [ours], [one_phase] = (
        counters(rocfuse.compile(with_config(module, config, "gfx942"), arch="gfx942"))
        for module in (transposed, plain)
    )
    assert ours.matrix_instructions == 4 * one_phase.matrix_instructions > 0


@pytest.mark.parametrize(
    ("arch", "shape", "group"),
    [("gfx1201", (16, 8, 3, 3), 2), ("sm_90", (16, 16, 4, 4), 1), ("gfx950", (16, 1, 3, 3), 16)],
)
def test_constant_weights_are_packed_and_inputs_are_channels_last(arch, shape, group):
    def body(b, x):
        x = relu(b, conv(b, x, weights(16, 8, 1, 1)))
        return upsample(b, x, weights(*shape), pad=1, group=group)

    program = checked(graph(body, "1x8x5x7xf16"), arch)
    buffers = program.manifest.buffers
    shapes = {buffers[name].type.shape for name in program.manifest.launches[-1].args}
    assert {(1, 5, 7, 16), (*shape[1:], 16)} <= shapes


def test_split_k_with_a_ragged_phase():
    config = "contract:v1:mPerBlock=32,nPerBlock=16,kPerBlock=16,numWaves=2,splitKFactor=3"
    module = graph(lambda b, x, w: upsample(b, x, w, stride=3), "1x24x13xf16", "24x9x4xf16")
    checked(with_config(module, config, "gfx1151"), "gfx1151")


def test_an_infinite_input_reaches_only_its_own_outputs():
    x, w = np.float32([[[1, np.inf, 1, 1]]]), np.ones((1, 4, 3), np.float32)
    [y] = rocfuse.compile(graph(upsample, x, w), arch="gfx942").run([x, w], device="sim")
    assert y[0].tolist() == [[1, 1, np.inf, np.inf, np.inf, 1, 2, 1, 1]] * 4


def test_hip_fuse_rocmlir_leaves_it_alone():
    module = graph(lambda b, x, w: relu(b, upsample(b, x, w)), "1x4x5x5xf32", "4x6x2x2xf32")
    HipFuseRocmlir("gfx1151").run(module)
    [kernel] = dispatch.kernels_in(module.operation)
    assert "hip.max" in str(kernel) and "conv_transpose" not in str(kernel)
    assert len(checked(module, "gfx1151").manifest.launches) == 2


@pytest.mark.parametrize(
    ("w", "options", "cause"),
    [
        ("6x4x2x2xf32", {}, "has 4 input channels, but its weights take 6"),
        ("4x6x2x2xf32", {"group": 3}, "into 3 groups"),
        ("4x6x2x2xf32", {"pad": 5}, "pads that leave no output"),
        ("4x6x2x2xf32", {"extra": -1}, "below 0 in 'output_padding'"),
        ("4x6x2x2xf32", {"output_padding": (1,)}, "needs 2 values in 'output_padding'"),
        ("4x6x2x2xf32", {"kernel_shape": (3, 3)}, "kernel_shape that differs"),
    ],
)
def test_bad_geometry_is_refused(w, options, cause):
    with pytest.raises(rocfuse.Error, match=cause):
        graph(lambda b, x, w: upsample(b, x, w, **options), "1x4x5x5xf32", w)
