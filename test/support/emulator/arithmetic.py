"""Vector arithmetic. tinygrad does all of it, but for the few corrections here."""

import re

import numpy as np
from ml_dtypes import bfloat16
from support.emulator.errors import Unsupported
from support.emulator.translation import translated

_QUIET_NAN = 0x7FC00000
_VOP1, _VOPC = 0x3F, 0x3E


def arithmetic(x):
    if re.search(r" (mul|div):\d", x.text) or re.search(r"_sdwa .*[-|]v", x.text):
        raise Unsupported("tinygrad ignores its modifiers")
    if x.family == "cdna" and re.fullmatch(r"v_\w+16\w*_e32", x.name):
        return _in_low_registers(x)
    if re.match(r"v_m(ax|in)imum3?_f32", x.name):
        return _keeping_nans(x)
    if x.family == "cdna" and x.name == "v_dot2_f32_bf16":
        return _dot2_of_bf16(x)
    return translated(x)


def _dot2_of_bf16(x):
    """tinygrad has this right on RDNA, and in its two-operand form."""
    if re.search("neg|op_sel|clamp", x.text):
        raise Unsupported("its modifiers are not known")
    result, *factors, addend = x.operands

    def run(wave):
        left, right = (wave.read(name)[0].view(bfloat16).astype(np.float32) for name in factors)
        total = (left * right).reshape(-1, 2).sum(axis=1) + wave.read(addend).view(np.float32)
        wave.write(result, total.view(np.uint32))

    return run


def _keeping_nans(x):
    """tinygrad's `maximum` and `minimum` drop a NaN, which would hide garbage behind a ReLU."""
    by_tinygrad, sources = translated(x), [name.strip("-|") for name in x.operands[1:]]

    def run(wave):
        has_nan = np.isnan([wave.read(name)[0].view(np.float32) for name in sources]).any(axis=0)
        by_tinygrad(wave)
        wave.registers(x.operands[0])[0, has_nan & wave.active()] = _QUIET_NAN

    return run


def _in_low_registers(x):
    """In a 16-bit operand tinygrad takes v128 for the high half of v0, which only RDNA does.

    So the registers from v128 on change places with unused low ones for the one instruction.
    """
    word, form = x.words[0], x.words[0] >> 25
    shifts = [0] * (word >> 8 & 1) + [9] * (form != _VOP1) + [17] * (form != _VOPC)
    named = {shift: word >> shift & 0xFF for shift in shifts}
    high = sorted({number for number in named.values() if number >= 128})
    low = [number for number in range(8) if number not in named.values()][: len(high)]
    for shift, number in named.items():
        x = x.with_field(0, shift, 8, low[high.index(number)]) if number in high else x
    by_tinygrad = translated(x)

    def run(wave):
        wave.v[low + high] = wave.v[high + low]
        by_tinygrad(wave)
        wave.v[low + high] = wave.v[high + low]

    return run if high else by_tinygrad
