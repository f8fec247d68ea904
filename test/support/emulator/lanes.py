"""Instructions that move data between lanes.

tinygrad knows which lane each one reads, but it mishandles lanes that are off, literal selectors,
and a result in the source's register. So it is run once on the lanes' own numbers, to learn the
pattern, and the data is moved here.
"""

import re
from dataclasses import replace
from functools import cache

import numpy as np
from support.emulator.arithmetic import arithmetic
from support.emulator.errors import Unsupported
from support.emulator.instruction import Instruction, vector_halves
from support.emulator.translation import tinygrad, translated
from support.emulator.wave import Wave

_NO_LANE = -1
_V0 = 256
_MOVE_V0_TO_V1 = 0x7E0202FA, 0xFF000000
"""`v_mov_b32_dpp v1, v0` in every row and bank, less its pattern."""
_ROW_BCAST15, _ROW_BCAST31, _ROW_SHARE, _ROW_XMASK = 0x142, 0x143, 0x15, 0x16


@cache
def _learn(probe, *scalars):
    """The lane that each lane reads in an instruction from v0 to v1. `scalars` go in s0 onward."""
    size = 64 if probe.family == "cdna" else 32
    wave = Wave(tinygrad().WaveState(size, size))
    wave.v[0], wave.s[: len(scalars)] = np.arange(size), scalars
    wave.v[1].view(np.int32)[:] = _NO_LANE
    translated(probe)(wave)
    return wave.v[1].view(np.int32).copy()


def _dpp_sources(x, pattern):
    lane = np.arange(64 if x.family == "cdna" else 32)
    row = lane & ~15
    if pattern >> 4 == _ROW_XMASK:
        return lane ^ pattern & 15
    if pattern >> 4 == _ROW_SHARE:
        return row | pattern & 15
    if pattern == _ROW_BCAST15:
        return np.where(lane >= 16, row - 1, _NO_LANE)
    if pattern == _ROW_BCAST31:
        return np.where(lane >= 32, 31, _NO_LANE)
    first, second = _MOVE_V0_TO_V1
    return _learn(Instruction(x.family, "v_mov_b32_dpp", (first, second | pattern << 8)))


def _fetch(wave, values, sources, reads_lanes_that_are_off, gives_zero):
    """What each lane gets, and the lanes that take part. One with no source gets 0, or sits out."""
    active = wave.active()
    is_found = (sources != _NO_LANE) & (active[sources] | bool(reads_lanes_that_are_off))
    return np.where(is_found, values[sources], 0), active & (is_found | bool(gives_zero))


def _without_dpp(x, spare):
    """The same operation on the register `spare`, in place of the first source."""
    name, _, rest = x.text.partition(" ")
    is_long, operands = len(x.words) == 3, rest.split(", ")
    source = next(n for n, text in enumerate(operands) if n and re.match(r"-?\|?v\d", text))
    operands[source] = re.sub(r"v\d+", f"v{spare}", operands[source], count=1)
    name = name.removesuffix("_dpp") + "_e32" * (not is_long)
    plain = replace(x, text=f"{name} {', '.join(operands)}", words=x.words[:-1])
    return plain.with_field(is_long, 0, 9, _V0 + spare)


def dpp(x):
    control = x.words[-1]
    if "dpp8" in x.text or x.name.startswith("v_cmpx") or re.search(r"v\[|\.h", x.text):
        raise Unsupported("this form of DPP is not known")
    if control >> 20 & 15 and len(x.words) == 2:
        raise Unsupported("tinygrad has these modifiers only with its own DPP")
    sources = _dpp_sources(x, control >> 8 & 0x1FF)
    lane = np.arange(len(sources))
    is_enabled = (control >> 28 + lane // 16 & control >> 24 + lane // 4 % 4 & 1).astype(bool)
    spare = next(n for n in range(8) if not vector_halves(x.text) >> 2 * n & 3)
    operation = arithmetic(_without_dpp(x, spare))

    def run(wave):
        kept, flags = wave.v[spare].copy(), (control >> 18 & 1, control >> 19 & 1)
        wave.v[spare], lanes = _fetch(wave, wave.v[control & 0xFF], sources, *flags)
        with wave.only(lanes & is_enabled):
            operation(wave)
        wave.v[spare] = kept

    return run


def permute_rows(x):
    """`v_permlane16_b32` and `v_permlanex16_b32`."""
    flags, selectors_in_s0_and_s1 = (x.words[0] >> 11 & 1, x.words[0] >> 12 & 1), _V0 | 1 << 18
    probe = Instruction(x.family, x.name, (x.words[0] & 0xFFFF0000 | 1, selectors_in_s0_and_s1))

    def run(wave):
        sources = _learn(probe, *map(wave.scalar, x.operands[2:]))
        values, lanes = _fetch(wave, wave.registers(x.operands[1])[0], sources, *flags)
        wave.registers(x.operands[0])[0, lanes] = values[lanes]

    return run


def swap_rows(x):
    """The odd rows of 16 or 32 lanes in one register change places with another's even rows."""
    width = 16 if "16" in x.name else 32

    def run(wave):
        wave.require_all_lanes()
        first, second = (wave.registers(name).reshape(-1, 2, width) for name in x.operands)
        first[:, 1], second[:, 0] = second[:, 0].copy(), first[:, 1].copy()

    return run


def swizzle(x):
    mode, lane = x.words[0] & 0xFFFF, np.arange(64 if x.family == "cdna" else 32)
    if mode < 0x8000:
        sources = (lane & (32 | mode & 31) | mode >> 5 & 31) ^ mode >> 10
    elif mode < 0xC000:
        sources = lane & ~3 | mode >> lane % 4 * 2 & 3
    else:
        raise Unsupported("it rotates, or is for an FFT")

    def run(wave):
        values, _ = _fetch(wave, wave.registers(x.operands[1])[0], sources, False, True)
        wave.write(x.operands[0], values)

    return run
