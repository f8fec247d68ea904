"""Each schedule on both sides of each index boundary, run at both ends of its grid."""

import itertools
import math
import re

import numpy as np
import pytest
from support.checked import assembly, conv, only_kernel, with_config
from support.graphs import graph
from support.large import ENDS, filled, sparse

import rocfuse
from rocfuse.checking.simulator.kernel import SimulatedKernel
from rocfuse.elements.index import Var, mask_of
from rocfuse.lowering.analysis.index_width import can_hold
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep

GIB = 2**30


def run_ends(body, *inputs, arch="gfx942", config=None):
    """Each launch's index bits, and the result as far as the first and last workgroups write it."""
    module = graph(body, *inputs)
    program = rocfuse.compile(with_config(module, config, arch) if config else module, arch=arch)
    buffers, kernels = program.manifest.buffers, program.manifest.kernels
    arrays = {name: sparse(buffer.type) for name, buffer in buffers.items()}
    arrays |= zip(program.inputs, inputs)
    written, workgroups = {}, 4
    for launch in program.manifest.launches:
        grid = math.prod(launch.grid)
        assert grid < 2**31 and grid * math.prod(launch.block) < 2**32
        for name in launch.scratch:
            if buffers[name].role == "workspace" and name not in written:
                written[name] = sparse(f"{buffers[name].type.size}xi1")
        SimulatedKernel(kernels[launch.kernel].target_ir).launch(
            launch.grid,
            launch.block,
            [arrays[name] for name in launch.args],
            [launch.args.index(name) for name in launch.outputs],
            [written.get(name) for name in launch.args],
            launch.dynamic_lds_bytes,
            workgroups=[n % grid for n in range(-workgroups, workgroups)],
            scratch=[launch.args.index(name) for name in launch.scratch],
        )
        workgroups //= 2  # A second kernel has one for the two parts of a tile.
    [result] = program.outputs
    bits = [kernels[launch.kernel].index_bits for launch in program.manifest.launches]
    return bits, arrays[result]


def negate(b, x):
    return b.op("hip.neg", x)


def matmul(b, x, w):
    return b.op("hip.matmul", x, w)


def around(row_bytes):
    """Rows that make exactly 2 GiB, one more, and more than 2^32 elements of any type."""
    rows = 2 * GIB // row_bytes
    return pytest.mark.parametrize(
        ("rows", "bits"), [(rows, 32), (rows + 1, 64), (8 * rows + 3, 64)]
    )


@pytest.mark.parametrize(
    ("like", "config", "bits"),
    [
        (f"{2**29}xf32", None, 32),
        (f"{2**29 + 1}xf32", None, 64),
        (f"{2**31}xi8", None, 32),
        (f"{2**31 + 1}xi8", None, 64),
        (f"{2**32 + 1024}xi8", "elem:v1:256,1,4,1,0", 64),
        (f"{2**32 + 1}xi8", "elem:v1:256,1,4,1,0", 64),
    ],
)
def test_elementwise(like, config, bits):
    ends = list(range(-300, 300))
    x = filled(like, ends)
    found, y = run_ends(negate, x, config=config)
    assert found == [bits]
    np.testing.assert_array_equal(y[ends], -x[ends])


@around(64 * 2)
def test_transpose(rows, bits):
    x = filled(f"{rows}x64xf16")
    found, y = run_ends(lambda b, x: b.transpose(x, (1, 0)), x)
    assert found == [bits]
    np.testing.assert_array_equal(y[:, ENDS], x[ENDS].T)


def total(axis):
    return lambda b, x: b.op("hip.reduce_sum", x, b.integers([axis]), keepdims=0)


@around(256 * 4)
def test_reduction(rows, bits):
    x = filled(f"{rows}x256xf32")
    found, y = run_ends(total(1), x, arch="gfx1201")
    assert found == [bits]
    np.testing.assert_array_equal(y[ENDS], x[ENDS].sum(1))


def test_more_columns_than_fit_in_32_bits():
    x = filled(f"12x{2**32 + 8}xi8", np.s_[:, ENDS])
    found, y = run_ends(total(0), x)
    assert found == [64]
    np.testing.assert_array_equal(y[ENDS], x[:, ENDS].sum(0))


@pytest.mark.parametrize(("steps", "counter"), [(2**31 - 1, "i32"), (2**31, "i64")])
def test_a_loop_counter_holds_its_count(steps, counter):
    module = graph(total(1), f"2x{4 * steps}xf32")
    config = "reduce:v1:lanes=1,vector=1"
    kernel = only_kernel(rocfuse.compile(with_config(module, config, "gfx942"), arch="gfx942"))
    assert re.search(rf"\b{steps} : {counter}\b", kernel.target_ir)


@around(64 * 2)
@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
def test_product(arch, rows, bits):
    x, w = filled(f"{rows}x64xf16"), filled("64x32xf16", np.s_[:])
    config = "gemm:mPerBlock=32,nPerBlock=32,kPerBlock=32,numStages=2"
    found, y = run_ends(matmul, x, w, arch=arch, config=config)
    assert found == [bits]
    np.testing.assert_array_equal(y[ENDS], x[ENDS] @ w)


@around(8 * 4 * 4 * 2)
def test_the_padding_of_a_convolution_does_not_count(rows, bits):
    x, w = filled(f"{rows}x8x4x4xf16"), filled("8x8x3x3xf16", np.s_[:])
    config = "gemm:mPerBlock=32,nPerBlock=16,kPerBlock=16"
    found, y = run_ends(lambda b, *xs: conv(b, *xs, pad=1), x, w, arch="gfx1151", config=config)
    assert found == [bits]
    padded = np.pad(x[ENDS], [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    np.testing.assert_array_equal(y[ENDS], np.einsum("nchwij,mcij->nmhw", windows, w))


def one_window(stride):
    return {
        "kernel_shape": (3,),
        "strides": (stride,),
        "pads": (1, 1),
        "dilations": (1,),
        "group": 1,
    }


@pytest.mark.parametrize(
    ("length", "stride", "bits"),
    [
        (2**27, 2**27 - 1, 32),
        (2**27 + 1, 2**27, 64),
        (2**27 + 1, 2**27 - 9, 32),
        (2**30 + 3, 2**30 + 2, 64),
    ],
)
def test_the_gradient_of_weights_counts_the_pixels_that_it_reads(length, stride, bits):
    """Each row has two windows, of which the second may stop short of its end."""
    places = [0, 1, *range(stride - 1, min(stride + 2, length))]
    x, dy = filled(f"2x4x{length}xf16", np.s_[..., places]), filled("2x8x2xf16")
    found, dw = run_ends(
        lambda b, *xs: b.op("rocfuse.conv_backward_weights", *xs, **one_window(stride)), x, dy
    )
    assert found == [bits]
    windows = np.pad(x[..., places], [(0, 0), (0, 0), (1, 5 - len(places))]).reshape(2, 4, 2, 3)
    np.testing.assert_array_equal(dw, np.einsum("ncpt,nfp->fct", windows, dy))


@around(8 * 8 * 2)
def test_the_gradient_of_a_strided_convolutions_input(rows, bits):
    dy, w = filled(f"{rows}x4x4xf16"), filled("4x8x3xf16", np.s_[:])
    attributes = one_window(2) | {"output_padding": (1,)}
    config = "gemm:mPerBlock=32,nPerBlock=16,kPerBlock=16"
    found, dx = run_ends(
        lambda b, *xs: b.op("hip.conv_transpose", *xs, **attributes),
        *(dy, w),
        arch="gfx1151",
        config=config,
    )
    assert found == [bits]
    # The grid starts with the first image's odd pixels, and ends with the last one's even pixels.
    taps = np.einsum("nfp,fct->ntcp", dy[ENDS], w)
    odd = taps[0, 2] + np.pad(taps[0, 0, :, 1:], [(0, 0), (0, 1)])
    np.testing.assert_array_equal([dx[0, :, 1::2], dx[-1, :, ::2]], [odd, taps[1, 1]])


@pytest.mark.parametrize(
    ("rows", "depth", "second_kernel", "bits"),
    [
        (2**23, 32, 0, [32]),
        (2**23 + 1, 32, 0, [64]),
        (2**26 + 1, 32, 1, [64, 64]),
        (2**23, 256, 1, [64, 32]),
    ],
)
def test_partial_sums(rows, depth, second_kernel, bits):
    """Two f32 parts of 32 columns are 256 bytes a row. A second kernel reads no operand."""
    x, w = filled(f"{rows}x{depth}xf16"), filled(f"{depth}x32xf16", np.s_[:])
    tile = "contract:v1:mPerBlock=32,nPerBlock=32,kPerBlock=16,numWaves=4"
    config = f"{tile},splitKFactor=2,fixupKernel={second_kernel}"
    # With one chiplet, the workgroups at the ends of the grid have both parts of the end tiles.
    found, y = run_ends(matmul, x, w, arch="gfx90a", config=config)
    assert found == bits
    np.testing.assert_array_equal(y[ENDS], x[ENDS] @ w)


LIMIT = 2 * GIB // 4


@pytest.mark.parametrize(
    ("part", "bits"),
    [
        (np.s_[0 : 2**18 : 1], 32),
        (np.s_[LIMIT - 9 : LIMIT : 1], 32),
        (np.s_[LIMIT - 9 : LIMIT + 1 : 1], 64),
        (np.s_[4 * LIMIT - 9 : 4 * LIMIT : 1], 64),
        (np.s_[LIMIT - 1 : 0 : -(2**26)], 32),
        (np.s_[LIMIT : 0 : -(2**26)], 64),
        (np.s_[4 * LIMIT - 1 : 0 : -(2**28)], 64),
    ],
)
def test_a_slice_of_8_gibibytes_counts_what_it_reads(part, bits):
    x = filled(f"{4 * LIMIT}xf32", part)
    found, y = run_ends(lambda b, x: b.slice(x, 0, part.start, part.stop, part.step), x)
    assert found == [bits]
    np.testing.assert_array_equal([y[:9], y[-9:]], [x[part][:9], x[part][-9:]])


@pytest.mark.parametrize(("end", "bits"), [(LIMIT, 32), (LIMIT + 1, 64)])
def test_what_a_mask_hides_does_not_count(end, bits):
    def body(b, x):
        return b.op("hip.pad", b.slice(x, 0, end - 50, end), b.integers([70, 70]))

    x = filled(f"{4 * LIMIT}xf32", np.s_[end - 200 : end + 200])
    found, y = run_ends(body, x)
    assert found == [bits]
    np.testing.assert_array_equal(y, np.pad(x[end - 50 : end], 70))


@around(64 * 4)
def test_a_gather_may_read_any_row(rows, bits):
    table, indices = filled(f"{rows}x64xf32"), np.int64([rows - 1, 0, -1])
    found, y = run_ends(lambda b, *xs: b.op("hip.gather", *xs), table, indices)
    assert found == [bits]
    np.testing.assert_array_equal(y, table[indices])


@pytest.mark.parametrize(("row", "bits"), [(3, 32), (-1, 64)])
def test_a_gather_of_a_known_row_reads_only_that(row, bits):
    table = filled("262144x8960xf32", row)
    found, y = run_ends(lambda b, x: b.op("hip.gather", x, b.scalar(row, DType.I64)), table)
    assert found == [bits]
    np.testing.assert_array_equal(y[-1000:], table[row, -1000:])


def test_can_hold_agrees_with_counting():
    i, j = Var("i", 23), Var("j", 7)

    def conditions(i, j, least):
        return i % 5 * 9 + i // 5 + j - least, 8 - i // 4 - j, (i + j) % 3 * -1

    for least in range(35, 48):
        points = itertools.product(range(23), range(7))
        holds = any(min(conditions(*point, least)) >= 0 for point in points)
        assert can_hold(mask_of(*conditions(i.index, j.index, least))) == holds


@pytest.mark.parametrize(("switch", "kind"), [(0, "global"), (-1, "buffer")])
def test_a_32_bit_kernel_addresses_from_a_scalar_base(switch, kind):
    module = graph(lambda b, x, w: conv(b, x, w, stride=2, pad=1), "8x8x56x56xf16", "16x8x3x3xf16")
    config = f"gemm:mPerBlock=64,nPerBlock=16,kPerBlock=32,numStages=2,useBufferOps={switch}"
    text = assembly(rocfuse.compile(with_config(module, config, "gfx942"), arch="gfx942"))
    gathered = re.findall(rf"{kind}_load_ushort.*", text)
    assert gathered and all("s[" in load for load in gathered)


@around(4 * 4 * 8 * 2)
@pytest.mark.parametrize(
    ("groups", "config"),
    [
        (8, "window:v1:vector=4,rows=2,columns=3,unroll=9,numWaves=1"),
        (1, "contract:v1:mPerBlock=32,nPerBlock=16,kPerBlock=80,numWaves=2,patchWidth=8"),
    ],
    ids=["window", "patch"],
)
def test_neighbours_that_share_their_samples(groups, config, rows, bits):
    x, w = filled(f"{rows}x8x4x4xf16"), filled(f"8x{8 // groups}x3x3xf16", np.s_[:])
    found, y = run_ends(
        lambda b, *xs: conv(b, *xs, pad=1, group=groups), x, w, arch="gfx1151", config=config
    )
    assert found == [bits]
    padded = np.pad(x[ENDS], [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    dense = w if groups == 1 else w * np.eye(8)[..., None, None]
    np.testing.assert_array_equal(y[ENDS], np.einsum("nchwij,mcij->nmhw", windows, dense))
