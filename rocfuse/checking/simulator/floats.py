"""Floating-point arithmetic, library functions and the hardware's approximations."""

import math
from collections.abc import Callable

import numpy as np

from rocfuse.checking.simulator import rounding
from rocfuse.checking.simulator.chips import Chip
from rocfuse.checking.simulator.faults import Unsupported
from rocfuse.checking.simulator.integers import as_signed, as_unsigned
from rocfuse.checking.simulator.rounding import convert_float, flush_denormals, to_f64, widen
from rocfuse.checking.simulator.semantics import (
    Conversion,
    Function,
    Meaning,
    Pure,
    Rule,
    integer_attribute,
)
from rocfuse.checking.simulator.values import type_of, unsigned
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Array


def _ordering_zeros(pick: Function, merge_signs: Function) -> Function:
    """Make `pick` order -0 below +0. Equal operands can differ only in the sign of zero."""

    def extremum(a: Array, b: Array) -> Array:
        result: Array = pick(a, b)
        merge_signs(unsigned(a), unsigned(b), out=unsigned(result), where=a == b)
        return result

    return extremum


def _ignoring_nan(pick: Function) -> Function:
    # np.fmax and np.fmin return a signalling NaN or not, depending on the array's length.
    return lambda a, b: np.where(a != a, b, np.where(b != b, a, pick(a, b)))


def _one_by_one(function: Callable[[float], float]) -> Conversion:
    def apply(value: Array) -> Array:
        results = map(function, value.ravel().tolist())
        return np.fromiter(results, np.float64, value.size).reshape(value.shape)

    return apply


def _rsqrt(value: Array) -> Array:
    return 1 / np.sqrt(value)


def _round_half_away(value: Array) -> Array:
    whole = np.trunc(value)
    return np.where(np.abs(value - whole) >= 0.5, whole + np.sign(value), whole)


_maximum = _ordering_zeros(np.maximum, np.bitwise_and)
_minimum = _ordering_zeros(np.minimum, np.bitwise_or)

# Working in f32 and rounding again gives these correctly rounded results in f16 and bf16 too.
_EXACT: dict[str, Function] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.remf": np.fmod,
    "arith.maximumf": _maximum,
    "arith.minimumf": _minimum,
    "arith.maxnumf": _ignoring_nan(_maximum),
    "arith.minnumf": _ignoring_nan(_minimum),
    "math.sqrt": np.sqrt,
    "math.floor": np.floor,
    "math.ceil": np.ceil,
    "math.trunc": np.trunc,
    "math.round": _round_half_away,
    "math.roundeven": np.rint,
}

_ON_THE_SIGN: dict[str, Function] = {
    "arith.negf": np.negative,
    "math.absf": np.abs,
    "math.copysign": np.copysign,
}

_CLASSES: dict[str, Function] = {
    "math.isnan": np.isnan,
    "math.isinf": np.isinf,
    "math.isfinite": np.isfinite,
}


_LIBRARY: dict[str, Function] = {
    "math.rsqrt": _rsqrt,
    "math.cbrt": np.cbrt,
    "math.exp": np.exp,
    "math.exp2": np.exp2,
    "math.expm1": np.expm1,
    "math.log": np.log,
    "math.log2": np.log2,
    "math.log10": np.log10,
    "math.log1p": np.log1p,
    "math.erf": _one_by_one(math.erf),
    "math.erfc": _one_by_one(math.erfc),
    "math.sin": np.sin,
    "math.cos": np.cos,
    "math.tan": np.tan,
    "math.asin": np.arcsin,
    "math.acos": np.arccos,
    "math.atan": np.arctan,
    "math.atan2": np.arctan2,
    "math.sinh": np.sinh,
    "math.cosh": np.cosh,
    "math.tanh": np.tanh,
    "math.asinh": np.arcsinh,
    "math.acosh": np.arccosh,
    "math.atanh": np.arctanh,
    "math.powf": np.float_power,  # np.power takes sqrt for 0.5, which is wrong at -0 and -inf
}

_APPROXIMATIONS: dict[str, Function] = {
    "rocdl.exp2": np.exp2,
    "rocdl.log": np.log2,
    "rocdl.rcp": np.reciprocal,
    "rocdl.rsq": _rsqrt,
    "rocdl.sqrt": np.sqrt,
    "llvm.nvvm.ex2.approx.ftz.f": np.exp2,
    "llvm.nvvm.ex2.approx.ftz.f32": np.exp2,
    "llvm.nvvm.lg2.approx.ftz.f": np.log2,
    "llvm.nvvm.lg2.approx.ftz.f32": np.log2,
    "llvm.nvvm.rcp.approx.ftz.f": np.reciprocal,
    "llvm.nvvm.rsqrt.approx.ftz.f": _rsqrt,
    "llvm.nvvm.sqrt.approx.ftz.f": np.sqrt,
}

# In the order of arith's predicates; NaN compares false, so the unordered ones are negations.
_COMPARISONS: tuple[Function, ...] = (
    lambda a, b: (a < b) & False,
    np.equal,
    np.greater,
    np.greater_equal,
    np.less,
    np.less_equal,
    lambda a, b: (a < b) | (a > b),
    lambda a, b: (a == a) & (b == b),
    lambda a, b: ~((a < b) | (a > b)),
    lambda a, b: ~(a <= b),
    lambda a, b: ~(a < b),
    lambda a, b: ~(a >= b),
    lambda a, b: ~(a > b),
    np.not_equal,
    lambda a, b: (a != a) | (b != b),
    lambda a, b: (a < b) | True,
)


def _exact(op: ir.Operation, chip: Chip) -> Meaning:
    function, dtype = _EXACT[op.name], type_of(op.result).dtype
    if dtype.itemsize > 2:
        return Pure(function)
    return Pure(lambda *operands: function(*map(widen, operands)).astype(dtype))


def _library(op: ir.Operation, chip: Chip) -> Meaning:
    function, dtype = _LIBRARY[op.name], type_of(op.result).dtype
    return Pure(lambda *operands: convert_float(function(*map(to_f64, operands)), dtype))


def _approximation(op: ir.Operation, chip: Chip) -> Meaning:
    name = op.attributes["intrin"].value if op.name == "llvm.call_intrinsic" else op.name
    if name == "llvm.nvvm.sqrt.rn.f" and chip.is_nvidia:
        return Pure(np.sqrt)
    if name not in _APPROXIMATIONS:
        raise Unsupported(f"unknown intrinsic '{name}'")
    if name.startswith("llvm.nvvm") != chip.is_nvidia:
        raise Unsupported(f"{chip.name} has no {name}")
    if [str(value.type) for value in (*op.operands, *op.results)] != ["f32", "f32"]:
        raise Unsupported(f"{name} takes and gives one f32")
    function = _APPROXIMATIONS[name]
    return Pure(lambda x: flush_denormals(function(to_f64(flush_denormals(x))).astype(np.float32)))


def _fma(op: ir.Operation, chip: Chip) -> Meaning:
    size = type_of(op.result).dtype.itemsize
    if size == 8:
        return Pure(rounding.fma_f64)
    return Pure(rounding.fma_f32 if size == 4 else rounding.fma_narrow, (to_f64, to_f64))


def _compare(op: ir.Operation, chip: Chip) -> Meaning:
    comparison = _COMPARISONS[integer_attribute(op, "predicate")]
    return Pure(lambda a, b: comparison(widen(a), widen(b)))


def _classify(op: ir.Operation, chip: Chip) -> Meaning:
    return Pure(_CLASSES[op.name])


def _assembly(op: ir.Operation, chip: Chip) -> Meaning:
    text = op.attributes["asm_string"].value, op.attributes["constraints"].value
    if chip.is_nvidia and text == ("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r"):
        return Pure(lambda a, b, c: a & b | c)  # 0xEA is this function of 0xF0, 0xCC and 0xAA
    if text not in (("", "=v,0"), ("", "=r,0")):
        raise Unsupported("only assembly that is empty, and so passes its operand on, is supported")
    return Pure(lambda value: value)


def _resize(op: ir.Operation, chip: Chip) -> Meaning:
    if integer_attribute(op, "roundingmode"):
        raise Unsupported("only rounding to nearest even is supported")
    dtype = type_of(op.result).dtype
    return Pure(lambda value: convert_float(value, dtype))


def _from_integer(op: ir.Operation, chip: Chip) -> Meaning:
    dtype = type_of(op.result).dtype
    read = as_signed if op.name == "arith.sitofp" else as_unsigned
    return Pure(lambda value: rounding.integer_to_float(read(value), dtype))


def _to_integer(op: ir.Operation, chip: Chip) -> Meaning:
    dtype = type_of(op.result).dtype
    if dtype.kind == "b":
        return Pure(lambda value: np.trunc(widen(value)) != 0)
    through = dtype if op.name == "arith.fptosi" else np.dtype(f"u{dtype.itemsize}")
    return Pure(lambda value: widen(value).astype(through).view(dtype))


def _saturating(op: ir.Operation, chip: Chip) -> Meaning:
    """`v_cvt_i32_f32` and `cvt.s32.f32` both saturate, and give 0 for a NaN."""
    if [str(value.type) for value in (*op.operands, *op.results)] != ["f32", "i32"]:
        raise Unsupported("it takes one f32 and gives one i32")
    whole = np.rint if op.attributes["intrin"].value.endswith(".rn") else np.trunc
    return Pure(lambda x: whole(np.nan_to_num(to_f64(x))).clip(-(2**31), 2**31 - 1).astype("i4"))


def _towards_zero(x: Array) -> Array:
    nearest = x.astype(np.float32)
    is_beyond = abs(nearest.astype(np.int64)) > abs(x.astype(np.int64))
    return np.where(is_beyond, np.nextafter(nearest, np.float32(0)), nearest)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_EXACT, _exact),
    **dict.fromkeys(_ON_THE_SIGN, lambda op, chip: Pure(_ON_THE_SIGN[op.name])),
    **dict.fromkeys(_CLASSES, _classify),
    **dict.fromkeys(_LIBRARY, _library),
    **{name: _approximation for name in _APPROXIMATIONS if name.startswith("rocdl.")},
    "llvm.call_intrinsic": _approximation,
    "llvm.inline_asm": _assembly,
    "math.fma": _fma,
    "vector.fma": _fma,
    "arith.cmpf": _compare,
    "arith.extf": _resize,
    "arith.truncf": _resize,
    "arith.sitofp": _from_integer,
    "arith.uitofp": _from_integer,
    "arith.fptosi": _to_integer,
    "arith.fptoui": _to_integer,
    **dict.fromkeys(("llvm.fptosi.sat", "llvm.nvvm.f2i.rz.ftz", "llvm.nvvm.f2i.rn"), _saturating),
    "llvm.nvvm.i2f.rz": lambda op, chip: Pure(_towards_zero),
}
