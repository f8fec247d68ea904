"""The kernels of a convolution's gradients."""

import numpy as np
import pytest
from support.checked import checked, counters, only_kernel, with_config
from support.graphs import graph
from support.large import small_integers

import rocfuse
from rocfuse.dialects.ops.contractions import CHANNELS_INNERMOST, CONV_BACKWARD
from rocfuse.passes.rewrites import gradients

pytestmark = pytest.mark.sweep


def window(taps, stride, pad, dilation=1):
    geometry = {"kernel_shape": taps, "strides": stride, "pads": pad, "dilations": dilation}
    return {name: (n,) * (4 if name == "pads" else 2) for name, n in geometry.items()}


def channels_last(name, **attributes):
    def body(b, *tensors):
        images = (b.transpose(x, (0, 3, 1, 2)) for x in tensors)
        y = b.op(name, *images, **{"group": 1, CHANNELS_INNERMOST: True} | attributes)
        return b.transpose(y, (0, 2, 3, 1))

    return body


def of_data(*geometry, **others):
    return channels_last("hip.conv_transpose", output_padding=(1, 1), **window(*geometry), **others)


def of_weights(*geometry, **others):
    return channels_last(CONV_BACKWARD, **window(*geometry), **others)


@pytest.mark.parametrize(("taps", "slices"), [(3, 9 * 4), (1, 4 + 3), (5, 25 * 4)])
def test_a_phase_sums_only_its_own_taps(taps, slices):
    """A tap is four slices, and a phase that has no tap takes one."""
    module = graph(of_data(taps, 2, taps // 2), "1x4x4x64xf16", f"64x{taps}x{taps}x16xf16")
    config = "gemm:mPerBlock=16,nPerBlock=16,kPerBlock=16,numWaves=1"
    [counts] = counters(checked(with_config(module, config, "gfx942")))
    assert counts.matrix_instructions == slices


@pytest.mark.parametrize(
    ("arch", "geometry", "keys"),
    [
        ("gfx1201", (3, 2, 1), "splitKFactor=3,numStages=3"),
        ("gfx950", (4, 6, 2, 4), "streamK=1,workgroups=7"),
        ("sm_90", (5, 3, 0, 2), "workgroups=2,numStages=4"),
    ],
)
def test_uneven_phases_however_k_is_shared(arch, geometry, keys):
    taps = geometry[0]
    module = graph(of_data(*geometry, group=2), "1x3x2x48xf16", f"48x{taps}x{taps}x8xf16")
    config = f"contract:v1:mPerBlock=16,nPerBlock=16,kPerBlock=32,numWaves=1,{keys}"
    checked(with_config(module, config, arch), arch)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151"])
def test_the_gradient_of_weights_is_split_along_its_pixels(arch):
    program = checked(graph(of_weights(3, 2, 1), "4x31x31x8xf16", "4x16x16x16xf16"), arch)
    [launch] = program.manifest.launches
    assert only_kernel(program).kind == "contraction" and launch.scratch


def test_an_image_of_three_channels_is_copied_into_vectors(monkeypatch):
    monkeypatch.setattr(gradients, "_LEAST_SLOPES", 1)
    program = checked(
        graph(of_weights(3, 2, 1), "2x9x9x3xf16", "2x5x5x16xf16"), fusion="none", cache=False
    )
    assert (2, 9, 9, 8) in {x.shape for x in program.manifest.types("workspace").values()}


def test_a_depthwise_gradient_is_summed_for_each_image_first(monkeypatch):
    module = graph(of_weights(3, 2, 1, group=8), "3x48x48x8xf16", "3x24x24x8xf16")
    inputs = [small_integers(3, n, n, 8).astype(np.float16) - 2 for n in (48, 24)]
    [whole] = checked(module, cache=False).run(inputs, device="sim")
    monkeypatch.setattr(gradients, "_LEAST_SLOPES", 1)
    program = checked(module, cache=False)
    assert [x.size for x in program.manifest.types("workspace").values()] == [3 * 8 * 9]
    np.testing.assert_array_equal(program.run(inputs, device="sim")[0], whole)


@pytest.mark.parametrize("stored", ["16x8x3x3xf16", "16x72xf16"])
def test_channels_first_operands_are_turned_once(stored):
    def body(b, x, dy, w):
        w = b.reshape(w, (16, 8, 3, 3))
        attributes = {"group": 1, CHANNELS_INNERMOST: True, **window(3, 1, 1)}
        dx = b.op("hip.conv_transpose", dy, w, output_padding=(0, 0), **attributes)
        return [dx, b.op(CONV_BACKWARD, x, dy, **attributes)]

    program = checked(graph(body, "2x8x5x5xf16", "2x16x5x5xf16", stored))
    between = {x.shape for x in program.manifest.types("workspace").values()}
    assert between == {(2, 5, 5, 8), (2, 5, 5, 16), (8, 3, 3, 16)}


def test_a_stored_input_of_reductions_may_be_channels_last():
    """This is how the gradient of a batch norm feeds that of a convolution."""

    def body(b, x, dy):
        dy = b.transpose(dy, (0, 3, 1, 2))
        y = b.op("hip.mul", dy, dy)
        total = b.op("hip.reduce_sum", y, b.integers([0, 2, 3]), keepdims=0)
        attributes = {"group": 1, CHANNELS_INNERMOST: True, **window(1, 1, 0)}
        return [total, b.op(CONV_BACKWARD, x, y, **attributes)]

    checked(graph(body, "2x8x3x3xf32", "2x3x3x4xf32"))


def test_the_statistics_of_a_batch_are_summed_with_channels_side_by_side():
    def body(b, x):
        x = b.transpose(x, (0, 3, 1, 2))
        return b.op("hip.reduce_mean", x, b.integers([0, 2, 3]), keepdims=0)

    program = checked(graph(body, "3x39x39x16xf16"))
    [partials] = program.manifest.types("workspace").values()
    assert partials.shape[-1] == 16 < partials.size


@pytest.mark.parametrize(
    ("dy", "group", "cause"),
    [
        ("1x4x5x6xf32", 1, "needs a gradient of"),
        ("1x5x5x6xf32", 4, "into 4 groups"),
        ("1x5x5x6xf16", 1, "f16"),
    ],
)
def test_a_bad_gradient_is_refused(dy, group, cause):
    with pytest.raises(rocfuse.Error, match=cause):
        graph(of_weights(3, 1, 1, group=group), np.zeros((1, 5, 5, 4), np.float32), dy)
