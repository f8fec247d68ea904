"""Loads, stores and atomics. Each is checked, and then left to tinygrad where that has it right.

A function here makes what runs one instruction. That returns the LDS that it touched, if any,
or `SHARED_STORE`.
"""

import re

import numpy as np
from support.emulator.counters import (
    SHARED_STORE,
    has_shared_stores,
    is_direct_load,
    is_returning_atomic,
)
from support.emulator.errors import Fault, Unsupported
from support.emulator.translation import translated

_WORD = 0xFFFFFFFF


def _is_aligned(starts, size):
    """tinygrad addresses memory by dwords."""
    return not (starts & (min(size, 4) - 1)).any()


def _deliver(wave, x, rows):
    """Puts a row of bytes for each active lane in the registers that a load names."""
    active, target = wave.active(), wave.registers(x.operands[0])
    rows = np.ascontiguousarray(rows)
    if (size := rows.shape[1]) >= 4:
        target[:, active] = rows.view(np.uint32).T
        return
    is_signed = re.search(r"_(i8|i16|sbyte|sshort)", x.name)
    values = rows.view(f"{'i' if is_signed else 'u'}{size}")[:, 0]
    if "d16" in x.name:
        target[0].view(np.uint16)["_hi" in x.name :: 2][active] = values.astype(np.uint16)
    else:
        target[0, active] = values.astype(np.uint32)


def _stored(wave, x, operand):
    """A row of bytes for each active lane."""
    first = 2 if "_hi" in x.name else 0
    return wave.bytes_of(operand)[wave.active(), first : first + x.access_bytes]


def _touch_directly(wave, x):
    """A load straight to LDS puts each lane's bytes after those of the lane before."""
    if x.access_bytes not in (4, 16):
        raise Unsupported("it loads neither 4 nor 16 bytes to LDS")
    starts = int(wave.m0[0]) + x.offset + np.flatnonzero(wave.active()) * x.access_bytes
    return wave.lds.touch(wave, "load", starts, x.access_bytes)


def scalar_load(x):
    """Only its start is checked, since LLVM widens an aligned load past the end of its data."""
    by_tinygrad = translated(x)

    def run(wave):
        offset = np.uint32(wave.scalar(x.operands[2])).view(np.int32)
        wave.memory.check_scalar_load(wave.scalar(x.operands[1]) + int(offset) + x.offset)
        by_tinygrad(wave)

    return run


def _global_starts(wave, x):
    position = -2 if "load" in x.name else -3
    low, *high = wave.registers(x.operands[position])[:, wave.active()].astype(np.int64)
    return low + (high[0] << 32 if high else wave.scalar(x.operands[-1])) + x.offset


def global_access(x):
    by_tinygrad, size, is_store = translated(x), x.access_bytes, "store" in x.name

    def run(wave):
        starts = _global_starts(wave, x)
        wave.memory.check(starts, size, is_store)
        if _is_aligned(starts, size):
            by_tinygrad(wave)
        elif is_store:
            wave.memory.write(starts, _stored(wave, x, x.operands[1]))
        else:
            _deliver(wave, x, wave.memory.read(starts, size))
        return SHARED_STORE if is_store and wave.memory.is_shared(starts) else None

    return run


def global_load_to_lds(x):
    def run(wave):
        rows = wave.memory.read(_global_starts(wave, x), x.access_bytes)
        touch = _touch_directly(wave, x)
        wave.lds.bytes[touch.places] = rows.ravel()
        return touch

    return run


def global_load_transposed(x):
    """Eight lanes load a row each of an 8x8 block of 16-bit elements, and get a column each."""

    def run(wave):
        wave.require_all_lanes()
        blocks = wave.memory.read(_global_starts(wave, x), 16).reshape(-1, 8, 8, 2)
        _deliver(wave, x, blocks.swapaxes(1, 2).reshape(-1, 16))

    return run


def atomic_add(x):
    """tinygrad returns the old value on RDNA3 alone, and touches memory for lanes that are off.

    Kernels use it to tell other workgroups that their stores are done, so those must be.
    """

    def run(wave):
        if wave.active().any() and (wave.follows_open_stores or has_shared_stores(wave)):
            raise Fault("it signals before the workgroup's stores to scratch have been waited for")
        addends = _stored(wave, x, x.operands[-2]).copy().view(np.uint32)
        addends = -addends if "_sub" in x.name else addends
        olds = np.empty_like(addends)
        for lane, start in enumerate(_global_starts(wave, x)[:, None]):
            olds[lane] = wave.memory.read(start, 4).view(np.uint32)[0]
            wave.memory.write(start, (olds + addends)[lane, None].view(np.uint8))
        if is_returning_atomic(x):
            _deliver(wave, x, olds.view(np.uint8))

    return run


def _buffer_range(x, descriptor):
    """The base of a raw buffer, and how many bytes its bounds check lets through."""
    second, records, last = (descriptor >> shift & _WORD for shift in (32, 64, 96))
    if second >> 16 or last >> 23 & 1 or "idxen" in x.text:
        raise Unsupported("the buffer is not a raw one")
    if not (last >> 15 & 0xF if x.family == "cdna" else last >> 12 & 0x3F):
        raise Fault("the descriptor has no format, so it names no buffer")
    check = 3 if x.family == "cdna" else last >> 28 & 3
    if check < 2:
        raise Fault(f"OOB_SELECT is {check}, which checks an index that a raw buffer does not have")
    return descriptor & (2**48 - 1), 2**34 if check == 2 and records else records


def _buffer_parts(wave, x):
    """For each active lane, the address of each dword, and whether that is in range.

    The vector and immediate offsets wrap at 32 bits. The scalar one does not, and is checked too.
    """
    vector, descriptor, scalar = x.operands[-3:]
    base, limit = _buffer_range(x, wave.scalar(descriptor))
    offsets = (wave.read(vector)[0, wave.active()].astype(np.int64) + x.offset) & _WORD
    parts = offsets[:, None] + wave.scalar(scalar) + np.arange(0, x.access_bytes, 4)
    return base + parts, parts + min(x.access_bytes, 4) <= limit


def buffer_access(x):
    """tinygrad has whole dwords on CDNA, but its bounds check is not the hardware's."""
    part, is_store, is_direct = min(x.access_bytes, 4), "store" in x.name, is_direct_load(x)
    is_known = x.family == "cdna" and x.access_bytes in (4, 8, 16) and not (is_direct and x.offset)
    by_tinygrad = translated(x) if is_known else None

    def run(wave):
        starts, inside = _buffer_parts(wave, x)
        touch = _touch_directly(wave, x) if is_direct else None
        if by_tinygrad and len(starts) == wave.size and inside.all() and _is_aligned(starts, 4):
            wave.memory.check(starts, part, is_store)
            by_tinygrad(wave)
        elif is_store:
            data = _stored(wave, x, x.operands[0]).reshape(*starts.shape, part)
            wave.memory.write(starts[inside], data[inside])
        else:
            data = np.zeros((*starts.shape, part), np.uint8)
            data[inside] = wave.memory.read(starts[inside], part)
            if is_direct:
                wave.lds.bytes[touch.places] = data.ravel()
            else:
                _deliver(wave, x, data.reshape(-1, x.access_bytes))
        return SHARED_STORE if is_store and wave.memory.is_shared(starts[inside]) else touch

    return run


def _lds_offsets(x):
    if not re.search("(read|write)2|2addr", x.name):
        return np.array([x.offset])
    step = x.access_bytes * (64 if re.search("st(ride)?64", x.name) else 1)
    return step * np.array([x.modifier("offset0"), x.modifier("offset1")])


def lds_access(x):
    """tinygrad takes the data of a write from VGPRs even if it names AGPRs."""
    is_write, size = re.match("ds_(write|store)", x.name) is not None, x.access_bytes
    address, offsets = x.operands[not is_write], _lds_offsets(x)
    writes_agprs = is_write and x.operands[1].startswith("a")
    by_tinygrad = None if writes_agprs else translated(x)

    def run(wave):
        starts = (wave.registers(address)[0, wave.active(), None] + offsets) & _WORD
        touch = wave.lds.touch(wave, "write" if is_write else "read", starts, size)
        if by_tinygrad and _is_aligned(starts, size):
            by_tinygrad(wave)
        elif is_write:
            data = [_stored(wave, x, operand) for operand in x.operands[1:]]
            wave.lds.bytes[touch.places] = np.hstack(data).ravel()
        else:
            _deliver(wave, x, wave.lds.bytes[touch.places].reshape(-1, size * len(offsets)))
        return touch

    return run


def lds_read_transposed(x):
    """Sixteen lanes read a 4x16 block of 16-bit elements, four to a row, and get a column each."""

    def run(wave):
        wave.require_all_lanes()
        starts = (wave.registers(x.operands[1])[0].astype(np.int64) + x.offset) & _WORD
        if (starts % 8).any():
            raise Fault("an address is not a multiple of 8")
        touch = wave.lds.touch(wave, "read", starts, 8)
        blocks = wave.lds.bytes[touch.places].reshape(-1, 4, 16, 2)
        _deliver(wave, x, blocks.swapaxes(1, 2).reshape(-1, 8))
        return touch

    return run
