"""Inputs on which compilers have given wrong answers."""

import math

import numpy as np
import pytest
from support.graphs import graph
from support.symbolic import symbol, symbolic_graph

import rocfuse
from rocfuse import mlir
from rocfuse.checking.simulator.kernel import SimulatedKernel
from rocfuse.dialects import constants
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep

INF, NAN = np.inf, np.nan


@pytest.fixture(params=["gfx942", "gfx1151"])
def arch(request):
    return request.param


@pytest.fixture(params=["inputs", "constants"])
def run(request, arch):
    """Runs a graph of one output, its operands given at run time or open to folding."""

    def run(body, *arrays):
        if request.param == "inputs":
            module, inputs = graph(body, *arrays), list(arrays)
        else:
            module, inputs = graph(lambda b: body(b, *map(constants.create, arrays))), []
        return rocfuse.compile(module, arch=arch).run(inputs, device="sim")[0]

    return run


def op(name, **attributes):
    return lambda b, *inputs: b.op(name, *inputs, **attributes)


@pytest.mark.parametrize("name", ["hip.max", "hip.min"])
def test_min_and_max_keep_a_nan_from_either_side(run, name):
    found = run(op(name), np.float16([NAN, 1, 2]), np.float16([1, NAN, 2]))
    np.testing.assert_array_equal(found, [NAN, NAN, 2])


def test_a_cast_down_and_up_rounds(run):
    found = run(lambda b, x: b.cast(b.cast(x, DType.F16), DType.F32), np.float32([1 / 7]))
    assert found.tolist() == [0.142822265625]


def test_a_half_sum_is_rounded_before_it_is_compared(run):
    def body(b, x, y):
        return b.op("hip.equal", b.op("hip.add", x, y), x)

    assert run(body, np.float16([2048]), np.float16([1])).tolist() == [True]


def test_tanh_at_both_ends_and_near_zero(run):
    found = run(op("hip.tanh"), np.float32([50, -50, 1e-9]))
    np.testing.assert_array_equal(found, np.float32([1, -1, 1e-9]))


def test_softplus_neither_overflows_nor_loses_its_tail(run):
    large, small = run(op("hip.softplus"), np.float32([100, -75]))
    assert large == 100
    np.testing.assert_array_max_ulp(small, np.float32(math.exp(-75)), 4)
    assert run(op("hip.softplus"), np.float16([12])).tolist() == [12]


def test_a_negative_number_has_whole_powers(run):
    assert run(op("hip.pow", exponent=3.0), np.float32([-2])).tolist() == [-8]
    assert run(op("rocfuse.pow"), np.float32([-2]), np.float32([3])).tolist() == [-8]


def test_a_number_divided_by_itself_is_one(run):
    x = np.float32([41, 1e-39])
    assert run(op("hip.div"), x, x.copy()).tolist() == [1, 1]


def test_signs_in_integer_division(run):
    a, b = np.int32([-7, 7]), np.int32([3, -3])
    assert run(op("hip.mod"), a, b).tolist() == [2, -2]
    assert run(op("hip.mod", fmod=1), a, b).tolist() == [-1, 1]
    assert run(op("hip.div"), np.int32([-7]), np.int32([2])).tolist() == [-3]


def test_a_cast_to_bool_looks_at_every_bit(run):
    found = run(lambda b, x: b.cast(x, DType.I1), np.int32([256, 0]))
    assert found.view(np.uint8).tolist() == [1, 0]


def test_a_bool_byte_of_two_is_true(arch):
    def body(b, x):
        return b.op("hip.not", x), b.cast(x, DType.I32), b.op("hip.equal", x, b.scalar(1, DType.I1))

    x = np.uint8([2, 0, 1]).view(bool)
    negated, counted, is_true = rocfuse.compile(graph(body, x), arch=arch).run([x], device="sim")
    assert negated.view(np.uint8).tolist() == [0, 1, 0]
    assert counted.tolist() == is_true.view(np.uint8).tolist() == [1, 0, 1]


def test_a_cast_to_an_integer_saturates(run):
    found = run(lambda b, x: b.cast(x, DType.I32), np.float32([INF, -INF, NAN]))
    assert found.tolist() == [2**31 - 1, -(2**31), 0]


def test_broadcasts_along_the_last_axis_and_along_both(run):
    sixes, twos = np.full((2, 256, 1152), 6, np.float32), np.full((2, 256, 1), 2, np.float32)
    np.testing.assert_array_equal(run(op("hip.div"), sixes, twos), sixes / 2, strict=True)
    column, row = np.arange(5, dtype=np.int32)[:, None] * 10, np.arange(7, dtype=np.int32)[None]
    np.testing.assert_array_equal(run(op("hip.add"), column, row), column + row, strict=True)


def test_a_row_whose_first_tile_is_masked_stays_finite(run):
    scores = np.zeros((2, 4096), np.float16)
    scores[0, :-4] = -INF
    weights = run(op("hip.miopen.softmax"), scores)
    np.testing.assert_array_equal(weights[0], [0] * 4092 + [0.25] * 4)


@pytest.mark.parametrize("dtype", [DType.F16, DType.F32])
@pytest.mark.parametrize(("name", "number"), [("hip.mul", 128**-0.5), ("hip.div", 128**0.5)])
def test_attention_scores_are_scaled_before_they_can_overflow(dtype, name, number):
    def body(b, q, k, mask):
        scores = b.op(name, b.op("hip.matmul", q, k, transB=1), b.scalar(number, dtype))
        return b.op("hip.miopen.softmax", b.op("hip.add", scores, mask))

    inputs = [np.full((4, 128), 32, dtype.numpy)] * 2 + [np.zeros(4, dtype.numpy)]
    for fusion in ("graph", "none"):
        program = rocfuse.compile(graph(body, *inputs), arch="gfx942", dtype="f16", fusion=fusion)
        assert (program.run(inputs, device="sim")[0] == 0.25).all()


def spelled_out_attention(b, q, k, v, mask):
    scores = b.op("hip.mul", b.op("hip.matmul", q, k, transB=1), b.scalar(128**-0.5, DType.F16))
    return b.op("hip.matmul", b.op("hip.miopen.softmax", b.op("hip.add", scores, mask)), v)


def test_fused_attention_never_rounds_its_scores(run):
    large = np.full((4, 128), 32, np.float16)
    inputs = large, large, np.eye(4, dtype=np.float16), np.zeros(4, np.float16)
    assert (run(spelled_out_attention, *inputs) == 0.25).all()


def test_a_mask_may_hide_the_whole_first_tile_of_a_row(run):
    mask = np.where(np.arange(300) < 298, -INF, 0).astype(np.float16)
    q, k = np.ones((2, 128), np.float16), np.ones((300, 128), np.float16)
    values = np.arange(300, dtype=np.float16)[:, None]
    assert (run(spelled_out_attention, q, k, values, mask) == 298.5).all()


def test_a_long_product_gets_its_bias_once_and_its_relu_last(run):
    def body(b, x, w, bias):
        return b.op("hip.max", b.op("hip.gemm", x, w, bias), b.scalar(0, DType.F32))

    w = np.zeros((8192, 2), np.float32)
    w[0], w[-1] = 3, -5
    found = run(body, np.ones((1, 8192), np.float32), w, np.float32([0, 10]))
    assert found.tolist() == [[0, 8]]


@pytest.mark.parametrize(("axis", "start", "end", "step"), [(0, 6, 9, 2), (1, 4, 0, -3)])
def test_a_strided_slice_of_a_product_keeps_its_mask_off_the_operands(arch, axis, start, end, step):
    def body(b, x, w):
        return b.op("hip.neg", b.slice(b.op("hip.matmul", x, w), axis, start, end, step))

    x, w = (np.arange(m * n, dtype=np.float32).reshape(m, n) for m, n in ((33, 7), (7, 5)))
    [found] = rocfuse.compile(graph(body, x, w), arch=arch).run([x, w], device="sim")
    np.testing.assert_array_equal(found, -(x @ w).take(range(start, end, step), axis))


def test_a_large_odd_transpose_fits_in_lds(arch):
    x = np.random.default_rng(0).integers(0, 0x7C00, (635, 5632), np.uint16).view(np.float16)
    program = rocfuse.compile(graph(op("hip.transpose", perm=(1, 0)), x), arch=arch)
    [found] = program.run([x], device="sim")
    assert found.tobytes() == x.T.tobytes()
    assert all(kernel["lds_bytes"] <= 65536 for kernel in program.report()["kernels"].values())


def launch_only(program, arrays, workgroups):
    """Runs some workgroups of a Program of one launch, on its inputs and then its output."""
    [launch] = program.manifest.launches
    kernel = program.manifest.kernels[launch.kernel]
    named = dict(zip([*program.inputs, *program.outputs], arrays))
    named |= {n: np.zeros(x.shape, np.int64) for n, x in program.manifest.types("faults").items()}
    args = [named[name] for name in launch.args]
    output, *scratch = range(len(arrays) - 1, len(args))
    chosen = [n % math.prod(launch.grid) for n in workgroups(math.prod(launch.grid))]
    simulated = SimulatedKernel(kernel.target_ir)
    simulated.launch(launch.grid, launch.block, args, [output], workgroups=chosen, scratch=scratch)
    return kernel, launch


def sparse(path, shape, dtype):
    """An array of zeros that takes memory and disk only where it is touched."""
    return np.memmap(path, dtype, "w+", shape=shape)


def test_a_gather_from_a_huge_table_uses_wide_offsets(arch, tmp_path):
    table, row = sparse(tmp_path / "table", (262144, 8960), np.float32), np.zeros((1, 8960), "f4")
    table[255999] = np.arange(1, 8961)
    program = rocfuse.compile(graph(op("hip.gather"), table, "1xi32"), arch=arch)
    kernel, _ = launch_only(program, [table, np.int32([255999]), row], range)
    assert kernel.index_bits == 64
    np.testing.assert_array_equal(row[0], table[255999])


def test_more_than_four_gibibytes_are_all_written(arch, tmp_path):
    size = 2**32 + 1024
    x, y = (sparse(tmp_path / name, (size,), np.int8) for name in "xy")
    x[-2048:] = 4
    module = graph(lambda b, x: b.op("hip.add", x, b.scalar(1, DType.I8)), x)
    kernel, launch = launch_only(rocfuse.compile(module, arch=arch), [x, y], lambda _: [0, -2, -1])
    assert kernel.index_bits == 64
    assert math.prod(launch.grid) * math.prod(launch.block) < 2**32
    assert (y[:1024] == 1).all()
    assert (y[-2048:] == 5).all()


def test_outputs_that_share_a_destination_get_their_own_buffers(arch):
    def body(b, x):
        shared = mlir.create("tensor.empty", (), x.type)
        return [
            mlir.create(name, [b.context, x, shared], x.type) for name in ("hip.neg", "hip.abs")
        ]

    x = np.float32([1, -2])
    negated, absolute = rocfuse.compile(graph(body, x), arch=arch).run([x], device="sim")
    assert (negated.tolist(), absolute.tolist()) == ([-1, 2], [1, 2])


@pytest.mark.parametrize("rows", [1, 127, 128, 150, 200])
def test_a_loop_that_may_run_once_or_not_at_all_is_kept(arch, rows):
    n = symbol("n", typical=128, least=1, most=200)
    module = symbolic_graph(
        lambda b, x: b.op("hip.reduce_sum", x, b.integers([0])), "n, 8: f16", n=n
    )
    [found] = rocfuse.compile(module, arch=arch).run([np.ones((rows, 8), np.float16)], device="sim")
    assert found.ravel().tolist() == [rows] * 8
