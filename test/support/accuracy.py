"""The accuracy cases behind docs/reference/numerics.md, for the simulator or a GPU.

for case in cases():
    case.check(case.run("sm_90", device="cuda"))
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property

import ml_dtypes
import numpy as np
from support.graphs import graph

import rocfuse
from rocfuse.types.datatypes import DType

NARROW = (DType.F16, DType.BF16)
ROUNDED = 0.5
"""The bound that stands for "correctly rounded, ties to even"."""


def ulp(values, dtype):
    info = ml_dtypes.finfo(dtype.numpy)
    exponent = np.frexp(np.clip(np.abs(values), float(info.smallest_normal), float(info.max)))[1]
    return np.ldexp(1.0, exponent - 1 - info.nmant)


@np.errstate(all="ignore")
def rounded(values, dtype):
    """f64 values rounded once. ml_dtypes would go through f32."""
    step = ulp(values, dtype)
    return (np.rint(values / step) * step).astype(dtype.numpy)


@np.errstate(all="ignore")
def ulp_errors(got, truth):
    """Infinite where a NaN, an infinity or the sign of a zero is wrong."""
    dtype = DType.of(got.dtype)
    got = got.astype(np.float64)
    # An overflow counts as the step after the largest number.
    largest = float(ml_dtypes.finfo(dtype.numpy).max)
    beyond = largest + ulp(largest, dtype)
    errors = np.abs(got.clip(-beyond, beyond) - truth.clip(-beyond, beyond)) / ulp(truth, dtype)
    errors[(got == truth) | (np.isnan(got) & np.isnan(truth))] = 0
    wrong_zero = (truth == 0) & (np.signbit(got) != np.signbit(truth))
    errors[np.isnan(errors) | wrong_zero | (np.isinf(truth) & (got != truth))] = np.inf
    return errors


@dataclass
class Case:
    """One op on one type. `function` gives the truth from the inputs as f64."""

    op: str
    dtype: DType
    function: Callable
    ulps: float
    attributes: dict = field(default_factory=dict)
    arity: int = 1
    numerics: str = "exact"

    def __str__(self):
        fast = ["fast"] if self.numerics == "fast" else []
        return "-".join(map(str, [self.op, *self.attributes.values(), self.dtype, *fast]))

    @property
    def inputs(self):
        return [numbers(self.dtype)] if self.arity == 1 else list(pairs(self.dtype))

    @property
    def source(self):
        """MLIR text."""
        return str(graph(lambda b, *xs: b.op(self.op, *xs, **self.attributes), *self.inputs))

    @cached_property
    @np.errstate(all="ignore")
    def truth(self):
        # The multiply makes every NaN a quiet one; C's pow tells the two kinds apart.
        return self.function(*(x.astype(np.float64) * 1.0 for x in self.inputs))

    def compile(self, arch):
        return rocfuse.compile(self.source, arch=arch, numerics=self.numerics)

    def run(self, arch, device="sim"):
        return self.compile(arch).run(self.inputs, device=device)[0]

    def check(self, got):
        """Asserts the bound, and returns the largest error in ulps."""
        errors = ulp_errors(got, self.truth)
        wrong = errors > self.ulps
        if self.ulps == ROUNDED:
            wrong |= (got != rounded(self.truth, self.dtype)) & ~np.isnan(self.truth)
        worst = np.where(wrong, errors, -1).argmax()
        assert not wrong.any(), (
            f"{self}: {wrong.sum()} results are wrong; at {[float(x[worst]) for x in self.inputs]} "
            f"it gave {float(got[worst])} for {self.truth[worst]}, {errors[worst]:.3f} ulp off"
        )
        return errors.max()


def edges(dtype):
    info = ml_dtypes.finfo(dtype.numpy)
    limits = [info.smallest_subnormal, info.smallest_normal, info.max]
    positive = np.array([0, 0.5, 1, 2, 3, 41, np.inf, np.nan, *limits], dtype.numpy)
    return np.concatenate([positive, -positive])


def random_bits(dtype, count, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(count * dtype.bytes), dtype.numpy)


@cache
def numbers(dtype):
    """Every 16-bit float. For wider types, every binade, and densely where formulas are hard."""
    if dtype in NARROW:
        return np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
    count, reach = (2**15, 115) if dtype == DType.F32 else (2**11, 760)
    random = np.random.default_rng(0)
    sweeps = [random.uniform(-end, end, count) for end in (1.5, 5, 15, reach)]
    near_one = 1 + random.uniform(-1, 1, count) * 2.0 ** random.uniform(-24, 0, count)
    seams = np.array([2 / 3, 1, 4 / 3, 11.5, 14.5, 88.72284, 87.33655, 103.97208, 128], dtype.numpy)
    beside = seams.view(f"i{dtype.bytes}")[:, None] + np.arange(-8, 9, dtype=f"i{dtype.bytes}")
    beside = beside.ravel().view(dtype.numpy)
    spread = np.concatenate([*sweeps, near_one]).astype(dtype.numpy)
    return np.concatenate([edges(dtype), beside, -beside, spread, random_bits(dtype, count)])


@cache
@np.errstate(all="ignore")
def pairs(dtype):
    """Edges against edges, random bits, modest numbers, and quotients that are subnormal ties."""
    tiny = float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal)
    odd, even = np.meshgrid(np.arange(1, 128, 2), np.arange(2, 256, 2))
    modest = np.random.default_rng(1).uniform(-8, 8, (2, 2**13))
    parts = [
        np.meshgrid(edges(dtype), edges(dtype)),
        (random_bits(dtype, 2**16, 1), random_bits(dtype, 2**16, 2)),
        modest,
        (modest[0], modest[1].round()),
        (odd * even / 2 * tiny, even),
    ]
    return tuple(np.concatenate([p[n].ravel().astype(dtype.numpy) for p in parts]) for n in (0, 1))


def _each(function):
    return lambda x: np.fromiter(map(function, x.tolist()), np.float64, x.size)


def _sigmoid(x):
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


def _vanishing(x, gate):
    """`x * gate`, with the limit where that is infinity times zero."""
    return np.where(gate == 0, np.copysign(0, x), x * gate)


def _times_sigmoid(x, argument):
    root = np.exp(np.minimum(argument, 0) / 2)
    return _vanishing(x, root) * root / (1 + np.exp(-np.abs(argument)))


def _erf_gelu(x):
    return _vanishing(x / 2, _each(math.erfc)(-x / math.sqrt(2)))


def _tanh_gelu(x):
    return _times_sigmoid(x, math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def _power(x, exponent):
    # Given a lone exponent of 0.5, NumPy would take a square root, which differs at -0 and -inf.
    return np.float_power(x, exponent + np.zeros_like(x))


_LIBRARY = {
    "hip.sin": np.sin,
    "hip.cos": np.cos,
    "hip.atan": np.arctan,
    "rocfuse.expm1": np.expm1,
    "rocfuse.log1p": np.log1p,
    "rocfuse.tan": np.tan,
    "rocfuse.asin": np.arcsin,
    "rocfuse.acos": np.arccos,
    "rocfuse.sinh": np.sinh,
    "rocfuse.cosh": np.cosh,
    "rocfuse.asinh": np.arcsinh,
    "rocfuse.acosh": np.arccosh,
    "rocfuse.atanh": np.arctanh,
}


def function_cases(dtype):
    """The functions that rocfuse has its own formulas for."""
    ulps = 1 if dtype in NARROW else 4
    gate, tail = (8, 4096) if dtype == DType.F64 else (ulps, ulps)
    yield Case("hip.exp", dtype, np.exp, ulps)
    yield Case("hip.log", dtype, np.log, ulps)
    yield Case("rocfuse.log2", dtype, np.log2, ulps)
    yield Case("rocfuse.log10", dtype, np.log10, ulps)
    yield Case("hip.tanh", dtype, np.tanh, ulps)
    yield Case("hip.erf", dtype, _each(math.erf), ulps)
    yield Case("hip.sigmoid", dtype, _sigmoid, ulps)
    yield Case("hip.softplus", dtype, lambda x: np.logaddexp(x, 0), ulps)
    yield Case("hip.silu", dtype, lambda x: _times_sigmoid(x, x), gate)
    yield Case(
        "hip.gelu", dtype, _erf_gelu, 5 if dtype == DType.F32 else tail, {"approximate": "none"}
    )
    yield Case("hip.gelu", dtype, _tanh_gelu, tail, {"approximate": "tanh"})
    for a in (1.702, -0.02, 1e-30):
        yield Case("hip.swish", dtype, lambda x, a=a: _times_sigmoid(x, a * x), tail, {"alpha": a})


def arithmetic_cases(dtype):
    yield Case("hip.sqrt", dtype, np.sqrt, ROUNDED)
    yield Case("hip.reciprocal", dtype, np.reciprocal, ROUNDED)
    yield Case("hip.div", dtype, np.divide, ROUNDED, arity=2)
    yield Case("hip.mod", dtype, np.fmod, ROUNDED, {"fmod": 1}, arity=2)
    yield Case("hip.mod", dtype, np.mod, ROUNDED, {"fmod": 0}, arity=2)
    narrow = dtype in NARROW
    yield Case("hip.sqrt", dtype, np.sqrt, 1 if narrow else ROUNDED, numerics="fast")
    yield Case("hip.div", dtype, np.divide, 1 if narrow else 4, arity=2, numerics="fast")


def power_cases(dtype):
    ulps = 1 if dtype in NARROW else 4
    for y in (0.0, 3.0, 4.0, -2.0, -63.0, 0.5, -0.5, 2.5, -0.75, 40.5):
        yield Case("hip.pow", dtype, lambda x, y=y: _power(x, y), ulps, {"exponent": y})
    yield Case("rocfuse.pow", dtype, _power, ulps, arity=2)


def library_cases(dtype):
    """On the simulator these test only the plumbing, since it has NumPy for a device library."""
    for op, function in _LIBRARY.items():
        yield Case(op, dtype, function, 1 if dtype in NARROW else 5)


def cases(dtypes=(*NARROW, DType.F32, DType.F64)):
    groups = (function_cases, arithmetic_cases, power_cases, library_cases)
    return [case for dtype in dtypes for group in groups for case in group(dtype)]
