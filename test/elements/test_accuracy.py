"""The bounds of docs/reference/numerics.md, on compiled kernels."""

import math

import ml_dtypes
import numpy as np
import pytest
from support import accuracy
from support.accuracy import NARROW, Case, ulp_errors
from support.graphs import graph
from support.rough_instructions import LEANINGS, RoughInstructions

import rocfuse
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep

TYPES = (*NARROW, DType.F32, DType.F64)


def run(body, *inputs, arch="gfx942", **options):
    program = rocfuse.compile(str(graph(body, *inputs)), arch=arch, **options)
    return program.run(inputs, device="sim")


def cases_of(groups, dtypes):
    return [case for group in groups for dtype in dtypes for case in group(dtype)]


OWN = (accuracy.function_cases, accuracy.arithmetic_cases, accuracy.power_cases)


@pytest.mark.parametrize("case", cases_of(OWN, TYPES[:3]), ids=str)
def test_bound_holds_however_the_instructions_err(case, monkeypatch):
    instructions, program = RoughInstructions(monkeypatch), case.compile("gfx942")
    for leaning in LEANINGS:
        instructions.leaning = leaning
        case.check(program.run(case.inputs, device="sim")[0])


def test_rough_instructions_reach_the_kernel(monkeypatch):
    case = Case("hip.exp", DType.F32, np.exp, 4)
    instructions, program = RoughInstructions(monkeypatch), case.compile("gfx942")
    assert case.check(program.run(case.inputs, device="sim")[0]) < 1.5
    instructions.leaning = "up"
    assert case.check(program.run(case.inputs, device="sim")[0]) > 2


@pytest.mark.parametrize("case", cases_of(OWN[:2], [DType.BF16, DType.F32]), ids=str)
def test_nvidia(case):
    case.check(case.run("sm_90"))


@pytest.mark.parametrize("case", cases_of(OWN, [DType.F64]), ids=str)
def test_f64(case):
    case.check(case.run("gfx942"))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx1151", "sm_90"])
def test_library_functions(arch):
    cases = list(accuracy.library_cases(DType.F64))
    results = run(lambda b, x: [b.op(case.op, x) for case in cases], *cases[0].inputs, arch=arch)
    for case, got in zip(cases, results, strict=True):
        case.check(got)


@pytest.mark.large
@pytest.mark.parametrize("arch", ["gfx942", "gfx1151", "sm_90"])
@pytest.mark.parametrize("case", accuracy.cases(), ids=str)
def test_every_case(case, arch):
    case.check(case.run(arch))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_fast_operands_may_be_any_f32(dtype):
    """Under `fast`, a cast to 16 bits inside a kernel may round or not. Either is a right input."""
    x = accuracy.numbers(DType.F32)[::4].copy()
    unary = [c for c in cases_of(OWN[:2], [dtype]) if c.arity == 1]

    def body(b, x):
        narrow = b.cast(x, dtype)
        return [b.op(case.op, narrow, **case.attributes) for case in unary]

    with np.errstate(all="ignore"):
        operands = [v.astype(np.float64) * 1.0 for v in (x, x.astype(dtype.numpy))]
        for case, got in zip(unary, run(body, x, numerics="fast"), strict=True):
            errors = np.minimum(*(ulp_errors(got, case.function(v)) for v in operands))
            assert errors.max() <= 1, f"{case} at {x[errors.argmax()]}"


@pytest.mark.parametrize(
    ("op", "dtype", "x", "expected"),
    [
        ("hip.tanh", DType.F32, [50, -50, 1e-9], [1, -1, 1e-9]),
        ("hip.softplus", DType.F32, [100, -75], [100, 2.678637e-33]),
        ("hip.softplus", DType.F16, [12], [12]),
        ("hip.exp", DType.F32, [0, -100], [1, 3.7835e-44]),
        ("hip.log", DType.F32, [1, 1e-40], [0, -92.10341]),
        ("hip.sigmoid", DType.F32, [0, -100, 100], [0.5, 3.7835e-44, 1]),
        ("hip.silu", DType.BF16, [-np.inf, np.inf], [0, np.inf]),
        ("hip.gelu", DType.F16, [-np.inf, np.inf], [0, np.inf]),
    ],
)
def test_known_values(op, dtype, x, expected):
    [got] = run(lambda b, x: b.op(op, x), np.array(x, dtype.numpy))
    np.testing.assert_allclose(
        got.astype(float), np.array(expected, dtype.numpy).astype(float), 2e-7
    )


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_logarithms_of_powers_are_exact(dtype, monkeypatch):
    info = ml_dtypes.finfo(dtype.numpy)
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    tens = np.arange(math.ceil(math.log10(info.smallest_normal)), int(math.log10(info.max)) + 1)
    tens = tens[tens >= 0] if dtype in NARROW else tens  # 0.1 in 16 bits is too far from a tenth
    inputs = [x.astype(dtype.numpy) for x in (np.ldexp(1.0, twos), np.float_power(10, tens))]
    RoughInstructions(monkeypatch).leaning = "up"
    got = run(lambda b, x, y: [b.op("rocfuse.log2", x), b.op("rocfuse.log10", y)], *inputs)
    assert [x.tolist() for x in got] == [twos.tolist(), tens.tolist()]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_softmax_with_huge_masks_and_tiny_weights(dtype):
    least = -65504 if dtype == DType.F16 else -3.38e38
    rows = [[0, -np.inf, least, 0], [least] * 4, [least, -least, 0, -np.inf], [0, -10, -90, -99]]
    x = np.array(rows, dtype.numpy)
    weights = np.exp(x.astype(np.float64) - x.astype(np.float64).max(1, keepdims=True))
    [got] = run(lambda b, x: b.op("rocfuse.softmax", x, axis=1), x)
    errors = ulp_errors(got, weights / weights.sum(1, keepdims=True))
    assert errors.max() <= (1 if dtype in NARROW else 4)
