"""MFMA and WMMA."""

import re

import ml_dtypes
import numpy as np
from support.emulator.errors import Fault, Unsupported
from support.emulator.instruction import register_range
from support.emulator.translation import translated

_TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "i8": np.int8}
_FP8 = (
    (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
    (ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz),
)


def _form(x):
    found = re.fullmatch(r"v_mfma_f32_(16|32)x\1x\d+_(f8f6f4|([fb])[pf]8_\3[pf]8)", x.name)
    if found and x.modifier("cbsz") == x.modifier("blgp") <= (found[2] == "f8f6f4"):
        return int(found[1]), _FP8[x.has_fnuz][found[3] == "b" or x.modifier("cbsz")]
    found = re.fullmatch(r"v_mfma_[fi]32_(16|32)x\1x\d+_?(f16|bf16|f32|i8)(_1k)?", x.name)
    if not found or re.search("cbsz|abid|blgp", x.text):
        raise Unsupported("this form of MFMA is not known")
    return int(found[1]), _TYPES[found[2]]


def supplied_mfma(x):
    """A lane holds a run of K for one row of A and one column of B, and part of a column of D."""
    (side, dtype), (result, left, right, addend) = _form(x), x.operands
    groups, (register, lane) = 64 // side, np.indices((side * side // 64, 64))
    rows, columns = (register // 4 * groups + lane // side) * 4 + register % 4, lane % side
    sums = np.int32 if dtype == np.int8 else np.float32

    def along_k(wave, operand):
        runs = wave.bytes_of(operand).view(dtype).astype(np.float64).reshape(groups, side, -1)
        return runs.swapaxes(0, 1).reshape(side, -1)

    def run(wave):
        product = along_k(wave, left) @ along_k(wave, right).T
        total = product[rows, columns] + wave.read(addend).view(sums)
        wave.registers(result)[:] = total.astype(sums).view(np.uint32)

    return run


def mfma(x):
    """tinygrad has the rows of a 32x32 result in another order, reads A and B from VGPRs alone,
    lacks gfx90a's bf16 opcodes, cannot compile those for i8, has no FNUZ, and takes an f16 NaN or
    infinity for a number."""
    (side, dtype), supplied, factors = _form(x), supplied_mfma(x), x.operands[1:3]
    is_known = side == 16 and np.dtype(dtype).itemsize > 1 and "_1k" not in x.name
    is_known &= all(name[0] == "v" for name in factors)
    by_tinygrad = translated(x) if is_known else supplied

    def is_finite(wave, operand):
        return (wave.registers(operand).view(np.uint16) & 0x7C00).max() < 0x7C00

    def run(wave):
        wave.require_all_lanes()
        is_plain = dtype != np.float16 or all(is_finite(wave, name) for name in factors)
        (by_tinygrad if is_plain else supplied)(wave)

    return run


def _wmma_of_bytes(x):
    """tinygrad has no 8-bit floats here, and takes integers for signed whatever `neg_lo` says."""
    (result, *factors, addend), signed = x.operands, x.words[1] >> 29
    register, lane = np.indices((8, 32))
    if x.name.endswith("iu8"):
        sums, types = np.int32, [np.int8 if signed >> n & 1 else np.uint8 for n in range(2)]
    else:
        sums, types = np.float32, [_FP8[0][name == "bf8"] for name in x.name.split("_")[-2:]]
    rows = register * 2 + lane // 16 if x.family == "rdna3" else lane // 16 * 8 + register

    def along_k(wave, number):
        runs = wave.bytes_of(factors[number]).view(types[number])
        first, second = runs.astype(sums).reshape(2, 16, -1)
        return first if x.family == "rdna3" else np.hstack([first, second])

    def run(wave):
        product = (along_k(wave, 0) @ along_k(wave, 1).T)[rows, lane % 16]
        wave.registers(result)[:] = (product + wave.read(addend).view(sums)).view(np.uint32)

    return run


def wmma(x):
    """tinygrad takes a constant addend for a register, so the result's registers stand in."""
    result, *factors, addend = x.operands
    is_constant = register_range(addend) is None
    if x.name.endswith("8") and x.words[1] >> 29 & 3 != 3:
        multiply = _wmma_of_bytes(x)
    else:
        multiply = translated(x.with_field(1, 18, 9, 256 | x.words[0] & 0xFF) if is_constant else x)

    def run(wave):
        wave.require_all_lanes()
        for rows in map(wave.registers, factors) if x.family == "rdna3" else ():
            if (rows[:, :16] != rows[:, 16:]).any():
                raise Fault("the two halves of the wave hold different factors")
        if is_constant:
            wave.write(result, wave.read(addend))
        multiply(wave)

    return run
