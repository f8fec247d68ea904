"""Scalar and vector ops against Python's exact integers and rationals."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from support.simulated_kernels import evaluate, kernel

from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.filterwarnings("error")

SPECIALS = [-math.inf, -1.5, -0.0, 0.0, 2.0, math.inf, math.nan]


def array(values, element):
    return np.array(values, DType(element).numpy)


def pairs(values, element):
    return [array(side, element) for side in zip(*itertools.product(values, repeat=2))]


def spelled(values):
    """Tells -0 from +0, and makes NaN equal to itself."""
    return [repr(float(value)) for value in values]


def rounded(exact, element):
    """The rational `exact`, rounded to nearest even."""
    info = ml_dtypes.finfo(DType(element).numpy)
    size = abs(Fraction(exact))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    size = round(size / unit) * unit
    magnitude = math.inf if size > Fraction(float(info.max)) else float(size)
    return -magnitude if exact < 0 else magnitude


@pytest.mark.parametrize("bits", [1, 8, 32, 64])
def test_integer_ops_wrap(bits):
    top = 2**bits

    def signed(n):
        return (n + top // 2) % top - top // 2

    def toward_zero(a, b):
        return int(Fraction(a, b))

    numbers = sorted({signed(n) for n in (0, 1, 2, 7, -1, -7, top // 2, top // 2 - 1, top // 3)})
    models = {
        "addi": lambda a, b: a + b,
        "subi": lambda a, b: a - b,
        "muli": lambda a, b: a * b,
        "xori": lambda a, b: a ^ b,
        "divsi": lambda a, b: toward_zero(a, b) if b else None,
        "remsi": lambda a, b: a - b * toward_zero(a, b) if b else None,
        "floordivsi": lambda a, b: a // b if b else None,
        "ceildivsi": lambda a, b: -(-a // b) if b else None,
        "divui": lambda a, b: a % top // (b % top) if b else None,
        "remui": lambda a, b: a % top % (b % top) if b else None,
        "minsi": min,
        "maxui": lambda a, b: max(a % top, b % top),
        "shli": lambda a, b: a << b if 0 <= b < bits else None,
        "shrsi": lambda a, b: a >> b if 0 <= b < bits else None,
        "shrui": lambda a, b: a % top >> b if 0 <= b < bits else None,
    }
    statements = {f"arith.{op} %x0, %x1 : i{bits}": model for op, model in models.items()}
    statements[f"math.ctlz %x0 : i{bits}"] = lambda a, b: bits - (a % top).bit_length()
    statements[f"math.absi %x0 : i{bits}"] = lambda a, b: abs(a)
    if bits > 1:
        wide = f"%low, %r = arith.mul{{}}i_extended %x0, %x1 : i{bits}"
        statements[wide.format("u")] = lambda a, b: (a % top) * (b % top) >> bits
        statements[wide.format("s")] = lambda a, b: a * b >> bits
    for statement, model in statements.items():
        results = evaluate(statement, f"i{bits}", *pairs(numbers, f"i{bits}"))
        for (a, b), result in zip(itertools.product(numbers, repeat=2), results.tolist()):
            if (expected := model(a, b)) is not None:
                assert result % top == expected % top, (statement, a, b)


def test_integer_comparisons():
    a, b = pairs([-128, -1, 0, 1, 127], "i8")
    ua, ub = a.view(np.uint8), b.view(np.uint8)
    expected = {"eq": a == b, "ne": a != b, "slt": a < b, "sle": a <= b, "sgt": a > b}
    expected |= {"sge": a >= b, "ult": ua < ub, "ule": ua <= ub, "ugt": ua > ub, "uge": ua >= ub}
    for predicate, flags in expected.items():
        assert (evaluate(f"arith.cmpi {predicate}, %x0, %x1 : i8", "i1", a, b) == flags).all()


def test_float_comparisons():
    a, b = pairs(SPECIALS, "bf16")
    x, y = a.astype(np.float32), b.astype(np.float32)
    unordered = np.isnan(x) | np.isnan(y)
    plain = {"eq": x == y, "ne": x != y, "lt": x < y, "le": x <= y, "gt": x > y, "ge": x >= y}
    expected = {"ord": ~unordered, "uno": unordered, "true": True, "false": False}
    for name, flags in plain.items():
        expected |= {f"o{name}": flags & ~unordered, f"u{name}": flags | unordered}
    for predicate, flags in expected.items():
        assert (evaluate(f"arith.cmpf {predicate}, %x0, %x1 : bf16", "i1", a, b) == flags).all()


@pytest.mark.parametrize("element", ["f16", "bf16", "f32", "f64"])
@pytest.mark.parametrize("op", ["maximumf", "minimumf", "maxnumf", "minnumf"])
def test_extrema_order_zeros_and_treat_nan_as_named(op, element):
    def model(*operands):
        numbers = [x for x in operands if not math.isnan(x)]
        if len(numbers) < (1 if "num" in op else 2):
            return math.nan
        return (max if "max" in op else min)(numbers, key=lambda x: (x, math.copysign(1, x)))

    results = evaluate(f"arith.{op} %x0, %x1 : {element}", element, *pairs(SPECIALS, element))
    assert spelled(results) == spelled(model(*p) for p in itertools.product(SPECIALS, repeat=2))


@pytest.mark.parametrize(
    ("statement", "operand", "expected"),
    [
        ("arith.extsi %x0 : i1 to i32", True, -1),
        ("arith.extui %x0 : i1 to i32", True, 1),
        ("arith.extui %x0 : i8 to i64", -1, 255),
        ("arith.trunci %x0 : i32 to i1", 2, False),
        ("arith.trunci %x0 : i64 to i8", 0x180, -128),
        ("arith.sitofp %x0 : i1 to f32", True, -1.0),
        ("arith.uitofp %x0 : i64 to f32", -1, 2.0**64),
        ("arith.uitofp %x0 : i64 to bf16", -1, 2.0**64),
        ("arith.sitofp %x0 : i64 to f32", 2**60 + 2**36 + 1, 2.0**60 + 2.0**37),
        ("arith.sitofp %x0 : i64 to bf16", -(2**60 + 2**52 + 1), -(2.0**60 + 2.0**53)),
        ("arith.sitofp %x0 : i32 to bf16", 2**30 + 2**22 + 1, 2.0**30 + 2.0**23),
        ("arith.sitofp %x0 : i32 to f16", 65520, math.inf),
        ("arith.truncf %x0 : f64 to f16", 1 + 2.0**-11 + 2.0**-40, 1 + 2.0**-10),
        ("arith.truncf %x0 : f64 to bf16", 1 + 2.0**-8 + 2.0**-40, 1 + 2.0**-7),
        ("arith.truncf %x0 : f64 to bf16", 1 + 3 * 2.0**-8 - 2.0**-40, 1 + 2.0**-7),
        ("arith.truncf %x0 : f64 to bf16", -1e300, -math.inf),
        ("arith.truncf %x0 : f64 to bf16", -1e-300, -0.0),
        ("arith.extf %x0 : f16 to f64", 2.0**-24, 2.0**-24),
        ("arith.fptosi %x0 : bf16 to i8", -2.75, -2),
        ("arith.fptoui %x0 : f32 to i32", 2.0**32 - 256, -256),
        ("arith.fptoui %x0 : f64 to i64", 2.0**63, -(2**63)),
        ("arith.bitcast %x0 : bf16 to i16", 1.0, 0x3F80),
    ],
)
def test_casts_round_once(statement, operand, expected):
    source, _, result = statement.split()[-3:]
    assert spelled(evaluate(statement, result, array([operand], source))) == spelled([expected])


@pytest.mark.parametrize("element", ["f16", "bf16", "f32", "f64"])
def test_fma_rounds_once(element):
    rng = np.random.default_rng(0)
    info = ml_dtypes.finfo(DType(element).numpy)
    scales = rng.integers(info.minexp - 4, info.maxexp, (3, 600)) // np.repeat([1, 2, 40], 200)
    a, b, c = np.ldexp(rng.uniform(-1, 1, (3, 600)), scales).astype(info.dtype)
    c[500:] = -(a[500:] * b[500:])
    results = evaluate(f"math.fma %x0, %x1, %x2 : {element}", element, a, b, c)
    for *operands, result in zip(a, b, c, results):
        x, y, z = (Fraction(float(operand)) for operand in operands)
        assert float(result) == rounded(x * y + z, element), operands


@pytest.mark.parametrize(
    ("element", "a", "b", "c", "expected"),
    [
        # Rounded to f64 first, these two sums would land half way between two f32 values.
        ("f32", 1 + 2.0**-23, 2.0**-24 - 2.0**-47, 1 + 2.0**-23, 1 + 2.0**-23),
        ("f32", 2.0**-75 + 2.0**-98, 2.0**-75 - 2.0**-98, 2.0**-130 + 2.0**-149, None),
        ("f32", 1.0, 2.0**-24, 1.0, 1.0),
        ("f32", -0.0, 1.0, -0.0, -0.0),
        ("f64", -0.0, 1.0, -0.0, -0.0),
        ("f64", 1e308, 2.0, -1e308, 1e308),
        ("f64", 1e308, 1e308, -math.inf, -math.inf),
        ("f64", math.inf, 0.0, 1.0, math.nan),
    ],
)
def test_fma_corners(element, a, b, c, expected):
    operands = (array([x], element) for x in (a, b, c))
    result = evaluate(f"math.fma %x0, %x1, %x2 : {element}", element, *operands)
    assert spelled(result) == spelled([c if expected is None else expected])


def test_library_functions():
    names = "exp exp2 expm1 log log2 log1p tanh erf erfc sin cos tan asin acos atan sinh cosh"
    for name in [*names.split(), "asinh", "acosh", "atanh", "sqrt", "floor", "ceil", "trunc"]:
        x = array([1.25, 3.5] if name == "acosh" else [0.125, 0.75], "f32")
        expected = array([getattr(math, name)(value) for value in x.tolist()], "f32")
        assert (evaluate(f"math.{name} %x0 : f32", "f32", x) == expected).all(), name


@pytest.mark.parametrize(
    ("op", "operands", "expected"),
    [
        ("math.powf", (-0.0, 0.5), 0.0),
        ("math.powf", (-math.inf, 0.5), math.inf),
        ("math.powf", (-2.0, 3.0), -8.0),
        ("math.powf", (math.nan, 0.0), 1.0),
        ("arith.remf", (-7.0, 2.0), -1.0),
        ("arith.divf", (-1.0, 0.0), -math.inf),
        ("math.copysign", (2.0, -0.0), -2.0),
        ("math.roundeven", (-0.5,), -0.0),
        ("math.round", (2.5,), 3.0),
        ("math.rsqrt", (-0.0,), -math.inf),
        ("math.log", (-1.0,), math.nan),
        ("math.erf", (-math.inf,), -1.0),
    ],
)
def test_float_corners(op, operands, expected):
    names = ", ".join(f"%x{i}" for i in range(len(operands)))
    result = evaluate(f"{op} {names} : f32", "f32", *(array([x], "f32") for x in operands))
    assert spelled(result) == spelled([expected])


@pytest.mark.parametrize(
    ("amd", "nvidia", "operands", "expected"),
    [
        ("exp2", "ex2.approx.ftz.f32", [3, -126, -127], [8, 2.0**-126, 0]),
        ("log", "lg2.approx.ftz.f", [8, 1e-40], [3, -math.inf]),
        ("rcp", "rcp.approx.ftz.f", [4, -1e-40, -(2.0**127)], [0.25, -math.inf, -0.0]),
        ("rsq", "rsqrt.approx.ftz.f", [4, 1e-40], [0.5, math.inf]),
        ("sqrt", "sqrt.approx.ftz.f", [4, 1e-40], [2, 0]),
    ],
)
def test_approximations_flush_denormals(amd, nvidia, operands, expected):
    x = array(operands, "f32")
    call = f'llvm.call_intrinsic "llvm.nvvm.{nvidia}"(%x0) : (f32) -> f32'
    assert spelled(evaluate(f"rocdl.{amd} %x0 f32 -> f32", "f32", x)) == spelled(expected)
    assert spelled(evaluate(call, "f32", x, chip="sm_90")) == spelled(expected)


@pytest.mark.parametrize(
    ("element", "literal", "expected"),
    [
        ("bf16", "dense<[0x7FC0, 0xFF80, -0.0, 3.140625]>", [math.nan, -math.inf, -0.0, 3.140625]),
        ("f16", "dense<0x7C00>", [math.inf] * 4),
        ("f32", "dense<[1.0e-45, 0.1, 16777215.0, -1.0e+30]>", [1e-45, 0.1, 2**24 - 1, -1e30]),
        ("i64", "dense<[-9223372036854775808, 1]>", [-(2**63), 1]),
        ("i8", "dense<[255, 1]>", [-1, 1]),
        ("i16", f"dense<{list(range(128))}>", list(range(128))),
    ],
)
def test_constants(element, literal, expected):
    vector, memref = f"vector<{len(expected)}x{element}>", f"memref<?x{element}, 1>"
    body = f"""%v = arith.constant {literal} : {vector}
        vector.store %v, %out[%c0] : {memref}, {vector}"""
    out = np.zeros(len(expected), DType(element).numpy)
    kernel(f"%out: {memref}", body).launch([1], [1], [out], [0])
    assert spelled(out) == spelled(array(expected, element))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("%r = vector.shuffle %x, %s [3, 4, 0, 7] : V, V", lambda x: [x[3], x[1], x[0], x[1]]),
        ("%r = vector.insert %e, %x[3] : i32 into V", lambda x: [x[0], x[1], x[2], x[1]]),
        (
            """%p:4 = vector.to_elements %x : V
            %seven = arith.constant 7 : i32
            %r = vector.from_elements %p#3, %seven, %p#0, %e : V""",
            lambda x: [x[3], 7, x[0], x[1]],
        ),
        (
            """%h = vector.extract_strided_slice %x {offsets = [2], sizes = [2], strides = [1]}
                : V to vector<2xi32>
            %r = vector.insert_strided_slice %h, %s {offsets = [1], strides = [1]}
                : vector<2xi32> into V""",
            lambda x: [x[1], x[2], x[3], x[1]],
        ),
        (
            """%wide = vector.bitcast %x : V to vector<2xi64>
            %n = arith.constant dense<32> : vector<2xi64>
            %high = arith.shrui %wide, %n : vector<2xi64>
            %r = vector.bitcast %high : vector<2xi64> to V""",
            lambda x: [x[1], 0, x[3], 0],
        ),
        (
            """%m = arith.constant dense<[true, false, false, true]> : vector<4xi1>
            %r = arith.select %m, %x, %s : vector<4xi1>, V""",
            lambda x: [x[0], x[1], x[1], x[3]],
        ),
        (
            """%m = vector.shape_cast %x : V to vector<2x2xi32>
            %last = vector.extract %m[1, 0] : i32 from vector<2x2xi32>
            %r = vector.broadcast %last : i32 to V""",
            lambda x: [x[2]] * 4,
        ),
    ],
)
def test_vector_moves(body, expected):
    body = f"""%i = arith.muli %tid, %c4 : index
        %x = vector.load %in[%i] : memref<?xi32, 1>, V
        %e = vector.extract %x[1] : i32 from V
        %s = vector.broadcast %e : i32 to V
        {body}
        vector.store %r, %out[%i] : memref<?xi32, 1>, V"""
    x = np.arange(1, 13, dtype=np.int32).reshape(3, 4)
    out = np.zeros_like(x)
    parameters = "%in: memref<?xi32, 1>, %out: memref<?xi32, 1>"
    kernel(parameters, body.replace("V", "vector<4xi32>")).launch([1], [3], [x, out], [1])
    assert out.tolist() == [expected(row) for row in x.tolist()]


def test_poison_shows():
    assert np.isnan(evaluate("ub.poison : f32", "f32")).all()
    assert evaluate("ub.poison : i32", "i32")[0] < -(2**30)
