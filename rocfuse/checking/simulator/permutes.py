"""AMD's moves between the lanes of a wave, from the CDNA and RDNA ISA guides.

A row is 16 lanes, and a bank is 4 lanes of a row. The hardware gives a lane that reads an inactive
one a zero or its old value. No kernel means that, so here it is a fault.
"""

from functools import partial, reduce

import numpy as np

from rocfuse.checking.simulator.batch import Batch
from rocfuse.checking.simulator.chips import Chip, Family
from rocfuse.checking.simulator.faults import Unsupported, Violation, first_true
from rocfuse.checking.simulator.semantics import (
    Effect,
    Meaning,
    Pure,
    Rule,
    constant_operand,
    integer_attribute,
)
from rocfuse.checking.simulator.values import type_of, unsigned
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Array

_RDNA = (Family.RDNA2, Family.RDNA3, Family.RDNA4)


def _read(batch: Batch, value: Array, sources: Array, readers: Array | bool = True) -> Array:
    """Each lane gets `value` from its lane of `sources`. Only `readers` will use what they get."""
    if batch.mask is not None or batch.threads % batch.chip.wave_size:
        active = batch.by_wave(batch.active)
        if (stranded := active & readers & ~active[..., sources]).any():
            _, group, wave, lane = first_true(stranded)
            problem = f"divergent control flow: it reads lane {sources[lane]}, which is inactive"
            raise Violation(problem, group, wave * batch.chip.wave_size + lane)
    return batch.from_waves(batch.by_wave(value)[..., sources])


def _choose(batch: Batch, by_lane: Array, chosen: Array, other: Array) -> Array:
    return np.where(np.resize(by_lane, batch.threads), chosen, other)


def _require_word(op: ir.Operation) -> None:
    moved = type_of(op.operands[0])
    if moved.shape or moved.dtype.itemsize != 4:
        raise Unsupported("only a scalar of 32 bits is supported")


def _require_family(op: ir.Operation, chip: Chip, families: tuple[Family, ...]) -> None:
    if chip.family not in families:
        raise Unsupported(f"{chip.name} has no such instruction")
    if integer_attribute(op, "fi"):
        raise Unsupported("fetching from inactive lanes is not supported")


def _dpp_sources(control: int, chip: Chip) -> Array:
    """Map each lane of a row to the lane that it reads. A shift may leave the row."""
    lane, (kind, count) = np.arange(16), divmod(control, 16)
    if control <= 0xFF:  # quad_perm
        return np.asarray(lane // 4 * 4 + (control >> lane % 4 * 2) % 4)
    if kind == 0x10 and count:  # row_shl
        return lane + count
    if kind == 0x11 and count:  # row_shr
        return lane - count
    if kind == 0x12 and count:  # row_ror
        return (lane - count) % 16
    if control == 0x140:  # row_mirror
        return 15 - lane
    if control == 0x141:  # row_half_mirror
        return lane // 8 * 8 + 7 - lane % 8
    if kind == 0x16 and chip.family in _RDNA:  # row_xmask
        return lane ^ count
    raise Unsupported(f"DPP control {control:#x} is not supported on {chip.name}")


def _dpp(op: ir.Operation, chip: Chip) -> Meaning:
    _require_word(op)
    lane = np.arange(chip.wave_size)
    in_row = _dpp_sources(integer_attribute(op, "dppCtrl"), chip)[lane % 16]
    exists, sources = (in_row >= 0) & (in_row < 16), lane // 16 * 16 + in_row % 16
    rows, banks = integer_attribute(op, "rowMask"), integer_attribute(op, "bankMask")
    enabled = (rows >> lane // 16) & (banks >> lane // 4 % 4) & 1 == 1
    written = enabled if integer_attribute(op, "boundCtrl") else enabled & exists

    def move(batch: Batch, old: Array, value: Array) -> Array:
        moved = _read(batch, value, sources, enabled & exists)
        if (enabled & exists).all():
            return moved
        return _choose(batch, written, _choose(batch, exists, moved, np.zeros_like(moved)), old)

    return Effect(move)


def _uniform_word(operand: Array) -> int:
    if operand.size != 1:
        raise Violation("its lane selection must be the same in every thread")
    return int(unsigned(operand).item())


def _permlanex16(op: ir.Operation, chip: Chip) -> Meaning:
    _require_word(op)
    _require_family(op, chip, _RDNA)
    lane = np.arange(chip.wave_size)

    def move(batch: Batch, old: Array, value: Array, low: Array, high: Array) -> Array:
        words = np.where(lane % 16 < 8, _uniform_word(low), _uniform_word(high))
        return _read(batch, value, (lane // 16 ^ 1) * 16 + (words >> lane % 8 * 4) % 16)

    return Effect(move)


def _swap(size: int, op: ir.Operation, chip: Chip) -> Meaning:
    """The first operand's odd groups of `size` lanes change places with the second's even ones."""
    _require_family(op, chip, (Family.CDNA4,))
    lane = np.arange(chip.wave_size)
    is_odd = lane // size % 2 == 1
    partners = np.where(is_odd, lane - size, lane + size)

    def swap(batch: Batch, first: Array, second: Array) -> Array:
        """The two results are held as the items of a vector."""
        results = (
            _choose(batch, is_odd, _read(batch, second, partners), first),
            _choose(batch, is_odd, second, _read(batch, first, partners)),
        )
        return np.concatenate(np.broadcast_arrays(*results))

    return Effect(swap)


def _swizzle(op: ir.Operation, chip: Chip) -> Meaning:
    lane = np.arange(chip.wave_size)

    def move(batch: Batch, value: Array, offset: Array) -> Array:
        if (pattern := _uniform_word(offset)) >> 15:
            raise Violation("only the swizzle's bit-mask mode is supported")
        kept, added, flipped = (pattern >> shift & 31 for shift in (0, 5, 10))
        return _read(batch, value, lane // 32 * 32 + ((lane & kept | added) ^ flipped))

    return Effect(move)


def _permute_bytes(op: ir.Operation, chip: Chip) -> Meaning:
    """`v_perm_b32`: each byte of the selector picks one of eight, the second operand's first."""
    picks = constant_operand(op, 2, "selector").to_bytes(4, "little")
    if chip.is_nvidia or max(picks) > 7:
        raise Unsupported("only AMD's selectors of plain bytes are supported")

    def permute(high: Array, low: Array, _: Array) -> Array:
        parts = (unsigned(low if n < 4 else high) >> n % 4 * 8 & 0xFF for n in picks)
        word: Array = reduce(np.bitwise_or, (part << 8 * n for n, part in enumerate(parts)))
        return word.view(np.int32)

    return Pure(permute)


RULES: dict[str, Rule] = {
    "llvm.amdgcn.perm": _permute_bytes,
    "rocdl.update.dpp": _dpp,
    "rocdl.permlanex16": _permlanex16,
    "rocdl.permlane16.swap": partial(_swap, 16),
    "rocdl.permlane32.swap": partial(_swap, 32),
    "rocdl.ds_swizzle": _swizzle,
}
