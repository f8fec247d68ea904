"""Integer arithmetic against Python's integers, and the float cases that compilers get wrong."""

import itertools

import numpy as np
import pytest
from support.graphs import graph

import rocfuse
from rocfuse.checking.selftest.verdict import run_regardless
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep

INTEGERS = [DType(name) for name in ("i8", "ui8", "i16", "i32", "ui32", "i64", "ui64")]


def compiled(body, *inputs, arch="gfx942", **options):
    return rocfuse.compile(str(graph(body, *inputs)), arch=arch, **options)


def run(op, *inputs, numerics="exact", **attributes):
    program = compiled(lambda b, *xs: b.op(op, *xs, **attributes), *inputs, numerics=numerics)
    return program.run(inputs, device="sim")[0]


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def power(a, b, bits):
    return pow(a, abs(b), 2**bits) if b >= 0 or abs(a) == 1 else 0


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_ops(dtype):
    bits, info = dtype.bits, np.iinfo(dtype.numpy)
    numbers = {0, 1, 2, 3, 7, bits - 1, bits, bits + 1, 100, info.max // 3, info.max - 1, info.max}
    if dtype.is_signed:
        numbers |= {-n for n in numbers} | {info.min}
    pairs = list(itertools.product(sorted(numbers), repeat=2))

    def steps(amount):
        return amount if 0 <= amount < bits else bits

    # None stands for an unspecified result.
    ops = [
        ("hip.div", {}, lambda a, b: quotient(a, b) if b else None),
        ("hip.mod", {"fmod": 0}, lambda a, b: a % b if b else None),
        ("hip.mod", {"fmod": 1}, lambda a, b: a - quotient(a, b) * b if b else None),
        ("rocfuse.pow", {}, lambda a, b: power(a, b, bits)),
        ("rocfuse.shift_left", {}, lambda a, b: a << steps(b)),
        ("rocfuse.shift_right", {}, lambda a, b: a >> steps(b)),
    ]
    inputs = [np.array(column, dtype.numpy) for column in zip(*pairs)]
    program = compiled(lambda b, x, y: [b.op(op, x, y, **rest) for op, rest, _ in ops], *inputs)
    for (op, _, truth), got in zip(ops, run_regardless(program, inputs), strict=True):
        for pair, result in zip(pairs, got.tolist()):
            expected = truth(*pair)
            assert expected is None or (result - expected) % 2**bits == 0, (op, pair, result)


def test_signs_of_quotients_and_remainders():
    a, b = np.int32([-7, 7]), np.int32([3, -3])
    assert run("hip.mod", a, b).tolist() == [2, -2]
    assert run("hip.mod", a, b, fmod=1).tolist() == [-1, 1]
    assert run("hip.div", a, np.int32([2, 2])).tolist() == [-3, 3]


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16, DType.F32], ids=str)
def test_a_number_divided_by_itself(dtype):
    x = np.array([41, 6e-8, 60000] if dtype == DType.F16 else [41, 1e-39, 3e38], dtype.numpy)
    assert run("hip.div", x, x).tolist() == [1, 1, 1]


def test_a_negative_base_to_a_whole_power():
    base = np.float32([-2])
    assert run("hip.pow", base, exponent=3.0) == -8
    assert run("rocfuse.pow", base, np.float32([3])) == -8


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
def test_extremes_keep_nan(arch):
    inputs = np.float16([np.nan, 1, 2]), np.float16([1, np.nan, 3])
    ops = ("hip.max", "hip.min")
    program = compiled(lambda b, x, y: [b.op(op, x, y) for op in ops], *inputs, arch=arch)
    expected = [[np.nan, np.nan, 3], [np.nan, np.nan, 2]]
    np.testing.assert_array_equal(program.run(inputs, device="sim"), expected)


def test_a_sum_is_rounded_before_it_is_compared():
    inputs = np.float16([2048]), np.float16([1])
    program = compiled(lambda b, x, y: b.op("hip.equal", b.op("hip.add", x, y), x), *inputs)
    assert program.run(inputs, device="sim")[0].all()


@pytest.mark.parametrize(
    ("op", "arity", "instruction"), [("hip.sqrt", 1, b"sqrt.rn.f32"), ("hip.div", 2, b"div.rn.f32")]
)
def test_ptx_has_the_rounded_instruction(op, arity, instruction):
    """The simulator cannot see which one LLVM picks."""
    program = compiled(lambda b, *xs: b.op(op, *xs), *["64xf32"] * arity, arch="sm_90")
    [kernel] = program.report()["kernels"]
    assert instruction in program.code_object(kernel)
    assert b".approx" not in program.code_object(kernel)
