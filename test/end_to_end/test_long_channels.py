"""Norms over an open number of pixels, between convolutions, as a speech model has them."""

import functools

import numpy as np
import pytest
from support.graphs import main_graph
from support.rewriting import Ops
from support.symbolic import pinned, symbol, symbolic_graph

import rocfuse
from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.types.datatypes import DType

CHANNELS = 32
N = symbol("n", 5000, most=2**16)


def convolved(o, x):
    filters = o.weight(o.rng.normal(0, 0.1, (CHANNELS, CHANNELS, 1)).astype(np.float16))
    return o.conv(x, filters, kernel_shape=(1,), pads=(0, 0), strides=(1,), dilations=(1,), group=1)


def normalised(o, x):
    return o.layer_norm(x, o.scalar(1, DType.F16), axis=2)


def model(body, *inputs, n=N):
    image = f"1, {CHANNELS}, n: f16"
    return symbolic_graph(lambda b, *xs: body(Ops(b), *xs), image, *inputs, n=n)


def image(length, mean=0):
    return np.random.default_rng(length).normal(mean, 1, (1, CHANNELS, length)).astype(np.float16)


def expected(module, x, *others):
    fixed = pinned(module, {"n": x.shape[2]})
    return evaluate(main_graph(fixed), [x, *others])[0]


@functools.cache
def in_layout(order):
    """The norm of an input that lies in memory with its axes in `order`."""
    shape = ", ".join(("1", str(CHANNELS), "n")[axis] for axis in order)

    def body(builder, x):
        return normalised(Ops(builder), builder.transpose(x, order))

    return rocfuse.compile(symbolic_graph(body, f"{shape}: f16", n=N), arch="gfx1201")


@pytest.mark.parametrize("length", [0, 1, 127, 128, 129, 5001])
def test_both_layouts_give_the_same_right_bits(length):
    x = image(length, mean=200)  # its squares would cancel
    [first] = in_layout((0, 1, 2)).run([x], device="sim")
    [last] = in_layout((0, 2, 1)).run([x.transpose(0, 2, 1).copy()], device="sim")
    assert first.shape == x.shape and first.tobytes() == last.tobytes()
    if length:
        centred = x - x.mean(2, np.float64, keepdims=True)
        wanted = centred / np.sqrt((centred**2).mean(2, keepdims=True) + 1e-5)
        np.testing.assert_allclose(first, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_the_first_stage_has_a_workgroup_for_every_few_pixels(order):
    manifest = in_layout(order).manifest
    assert len(manifest.launches) == 3 and manifest.launches[0].grid[0] >= 5000 // 128 // 2
    assert not any(kernel.resources.scratch_bytes for kernel in manifest.kernels.values())


@pytest.mark.slow
def test_between_convolutions_every_image_is_f16_and_channels_last():
    module = model(
        lambda o, x: convolved(o, normalised(o, convolved(o, x))), n=symbol("n", 5000, 4999, 5001)
    )
    program = rocfuse.compile(module, arch="gfx942")
    tensors = program.manifest.types("workspace").values()
    images = {(x.shape, x.dtype) for x in tensors if x.size >= CHANNELS * 5000}
    assert images == {((1, 5000, CHANNELS), DType.F16)}
    wanted = expected(module, image(4999))
    np.testing.assert_allclose(program.run([image(4999)], device="sim")[0], wanted, atol=4e-3)


def test_whole_rows_side_by_side_do_not_spill():
    def body(builder, x):
        o, order = Ops(builder), (0, 2, 1)
        return o.transpose(o.softmax(o.transpose(x, order)), order)

    module = symbolic_graph(body, "1, n, 32: f16", n=symbol("n", 8192, 8000, 90000))
    program = rocfuse.compile(module, arch="gfx1201")
    assert not any(kernel.resources.scratch_bytes for kernel in program.manifest.kernels.values())


def test_layers_that_differ_only_in_their_slice_of_a_style_share_their_kernel():
    layers = 20

    def body(o, x, style):
        for n in range(layers):
            bias = o.slice(style, 1, n * CHANNELS, (n + 1) * CHANNELS)
            x = o.add(convolved(o, x), bias)
        return x

    module = model(body, f"1, {layers * CHANNELS}, 1: f16", n=symbol("n", 10, 9, 11))
    program = rocfuse.compile(module, arch="gfx942")
    assert len(program.manifest.launches) == layers + 1 and len(program.manifest.kernels) <= 4
    inputs = [image(9), image(layers).reshape(1, -1, 1)]
    wanted = expected(module, *inputs)
    np.testing.assert_allclose(program.run(inputs, device="sim")[0], wanted, atol=1e-2)
