"""One Program on both sides of each index boundary, run at both ends of its grid."""

import math
from bisect import bisect_left

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.large import ENDS, filled, sparse
from support.symbolic import symbol, symbolic_graph

import rocfuse
from rocfuse.checking.simulator.kernel import SimulatedKernel
from rocfuse.types.extents.atoms import LARGEST

CORNERS = ENDS, ENDS
"""The first element and the last."""
SYMBOLS = {name: symbol(name, 64, 1, LARGEST) for name in "mnp"}


def compiled(body, *inputs, arch="gfx942"):
    return rocfuse.compile(symbolic_graph(body, *inputs, **SYMBOLS), arch=arch)


def run_ends(program, *inputs):
    """The index bits, and the result as far as the first and last workgroups write it."""
    plan = program.planner.plan({name: x.shape for name, x in zip(program.inputs, inputs)}).manifest
    arrays = {name: sparse(buffer.type) for name, buffer in plan.buffers.items()}
    arrays |= zip(program.inputs, inputs)
    [launch], [result] = plan.launches, plan.types("output")
    grid, kernel = math.prod(launch.grid), plan.kernels[launch.kernel]
    assert grid * math.prod(launch.block) < 2**32
    SimulatedKernel(kernel.target_ir).launch(
        launch.grid,
        launch.block,
        [arrays.get(arg, arg) for arg in launch.args],
        [launch.args.index(result)],
        [None] * len(launch.args),
        launch.dynamic_lds_bytes,
        # Two at each end for each of eight chiplets, since those take stretches of the tiles.
        workgroups=sorted({n % grid for n in range(-16, 16)}),
    )
    return kernel.index_bits, arrays[result]


def around(program, shapes):
    """The most rows that get 32 bits, one more, and more than 2^32 elements, with their bits.

    `shapes` gives the inputs' for a number of rows. The first input is the largest tensor.
    """

    def is_wide(rows):
        plan = program.planner.plan(dict(zip(program.inputs, shapes(rows)))).manifest
        return plan.kernels[plan.launches[0].kernel].index_bits == 64

    row, dtype = math.prod(shapes(1)[0]), next(iter(program.inputs.values())).dtype
    many = 2**32 // row + 3
    first = bisect_left(range(many), True, lo=1, key=is_wide)
    assert (first - 1) * row * dtype.bytes <= 2**31, "32 bits last too long"
    assert (first + 1) * row * dtype.bytes > 0.99 * 2**31, "32 bits are given up too early"
    return [(first - 1, 32), (first, 64), (many, 64)]


def add(b, x, y):
    return b.op("hip.add", x, y)


@pytest.mark.parametrize("arch", ["gfx942", pytest.param("sm_90", marks=pytest.mark.large)])
def test_a_division_by_a_symbol(arch):
    program = compiled(add, "m, n: i8", "n: i8", arch=arch)
    for n in (3, 2**15 + 1, 2**16, 2**28 + 1):
        row = filled(f"{n}xi8")
        for m, wanted in around(program, lambda m, n=n: [(m, n), (n,)]):
            x = filled(f"{m}x{n}xi8", CORNERS)
            bits, y = run_ends(program, x, row)
            assert bits == wanted
            np.testing.assert_array_equal(y[CORNERS], x[CORNERS] + row[ENDS])


def test_a_fixed_divisor_of_more_than_32_bits():
    program = compiled(add, f"m, {2**32}: i8", "m, 1: i8")
    x, column = filled(f"2x{2**32}xi8", CORNERS), np.int8([[5], [9]])
    bits, y = run_ends(program, x, column)
    assert bits == 64
    np.testing.assert_array_equal(y[CORNERS], x[CORNERS] + column[:, 0])


def test_a_transpose():
    program = compiled(lambda b, x: b.transpose(x, (1, 0)), "m, n: f16")
    for m, wanted in around(program, lambda m: [(m, 30001)]):
        x = filled(f"{m}x30001xf16", CORNERS)
        bits, y = run_ends(program, x)
        assert bits == wanted
        np.testing.assert_array_equal(y[CORNERS], x[CORNERS])


def test_a_reduction():
    program = compiled(
        lambda b, x: b.op("hip.reduce_sum", x, b.integers([1]), keepdims=0), "m, n: f32"
    )
    for m, wanted in around(program, lambda m: [(m, 257)]):
        x = filled(f"{m}x257xf32")
        bits, y = run_ends(program, x)
        assert bits == wanted
        np.testing.assert_array_equal(y[ENDS], x[ENDS].sum(1))


def test_a_product():
    program = compiled(lambda b, *xs: b.op("hip.matmul", *xs), "m, 64: f16", "64, 32: f16")
    w = filled("64x32xf16", np.s_[:])
    for m, wanted in around(program, lambda m: [(m, 64), w.shape]):
        x = filled(f"{m}x64xf16")
        bits, y = run_ends(program, x, w)
        assert bits == wanted
        np.testing.assert_array_equal(y[ENDS], x[ENDS] @ w)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", pytest.param("sm_90", marks=pytest.mark.large)])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution(stride, arch):
    def body(b, x, w):
        window = {"kernel_shape": [3, 3], "pads": [1] * 4, "dilations": [1, 1]}
        return b.op("hip.conv", x, w, strides=[stride] * 2, group=1, **window)

    program = compiled(body, "m, 16, n, p: f16", "16, 16, 3, 3: f16", arch=arch)
    w = filled("16x16x3x3xf16", np.s_[:])
    for m, wanted in around(program, lambda m: [(m, 16, 5, 3), w.shape]):
        x = filled(f"{m}x16x5x3xf16")
        bits, y = run_ends(program, x, w)
        windows = sliding_window_view(np.pad(x[ENDS], [(0, 0)] * 2 + [(1, 1)] * 2), (3, 3), (2, 3))
        expected = np.einsum("bchwij,fcij->bfhw", np.float32(windows), np.float32(w))
        assert bits == wanted
        np.testing.assert_array_equal(y[ENDS], expected[..., ::stride, ::stride])


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", pytest.param("sm_90", marks=pytest.mark.large)])
def test_attention(arch):
    def body(b, *inputs):
        return b.op("rocfuse.attention", *inputs, scale=0.125)

    program = compiled(body, *["m, 1, n, 32: f16"] * 3, arch=arch)
    for m, wanted in around(program, lambda m: [(m, 1, 21, 32)] * 3):
        x = filled(f"{m}x1x21x32xf16")
        bits, y = run_ends(program, x, x, x)
        ends = np.float64(x[ENDS])
        weights = np.exp(0.125 * ends @ ends.swapaxes(2, 3))
        assert bits == wanted
        np.testing.assert_allclose(y[ENDS], weights / weights.sum(3, keepdims=True) @ ends, 2e-3)


def test_a_step_of_more_than_32_bits_over_a_small_tensor():
    rows = symbol("m", 1, 1, LARGEST)

    def body(b, x, w):
        flat = b.reshape(b.op("hip.matmul", x, w), (rows * 8,))
        return b.op("hip.neg", b.slice(flat, 0, 0, 2**62, 2**32 + 3))

    program = rocfuse.compile(symbolic_graph(body, "m, 8: f32", "8, 8: f32", m=rows))
    x = np.arange(1, 25, dtype=np.float32).reshape(3, 8)
    assert len(program.manifest.launches) == 1
    np.testing.assert_array_equal(program.run([x, np.eye(8, dtype=np.float32)], "sim")[0], [-1])
