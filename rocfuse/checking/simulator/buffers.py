"""AMD's buffer loads, which give zero for a lane that is out of its descriptor's range.

The generations differ in whether the scalar offset counts in the range check, in how the sum
wraps, and in what an access that is partly in range gives. Whatever depends on these is a fault.
"""

from typing import NamedTuple

import numpy as np

from rocfuse.checking.simulator.addressing import Access
from rocfuse.checking.simulator.batch import Batch
from rocfuse.checking.simulator.chips import Chip, Family
from rocfuse.checking.simulator.faults import Unsupported, Violation, first_true
from rocfuse.checking.simulator.global_memory import GlobalBuffer
from rocfuse.checking.simulator.memory import load_global
from rocfuse.checking.simulator.moves import reinterpret
from rocfuse.checking.simulator.pointers import Pointer, require_into_memref
from rocfuse.checking.simulator.semantics import (
    Effect,
    Meaning,
    Pure,
    Rule,
    constant_operand,
    integer_attribute,
)
from rocfuse.checking.simulator.values import NumpyType, spread, type_of, uniform, unsigned
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Array

DWORD = 4
_LOAD_BYTES = (1, 2, 4, 8, 12, 16)
_MOST_BYTES = 2**31
"""The largest buffer size. An offset with this bit set is always out of range."""

# Fields of a descriptor's last word.
_DESTINATION_SELECTS = 0xFFF
_RESOURCE_LEVEL = 1 << 24
_CHECK_RAW_OFFSET = 3 << 28


class _Generation(NamedTuple):
    format_bits: int
    """An untyped load ignores the format, unless it is zero, which marks an unbound buffer."""
    required_bits: int
    ignored_bits: int
    nontemporal: tuple[int, ...]
    """The values of `aux` that ask for a streaming load and nothing else."""


_GLC, _SLC, _DLC = 1, 2, 4
_NT, _TH_LOAD_NT = 2, 1
_GFX9 = _Generation(0xF << 15, 0, 7 << 12, (_SLC, _GLC | _SLC))
_GENERATIONS = {
    **dict.fromkeys((Family.GCN, Family.CDNA1, Family.CDNA2), _GFX9),
    **dict.fromkeys((Family.CDNA3, Family.CDNA4), _GFX9._replace(nontemporal=(_NT,))),
    Family.RDNA2: _Generation(0x7F << 12, _CHECK_RAW_OFFSET | _RESOURCE_LEVEL, 0, (_SLC,)),
    Family.RDNA3: _Generation(0x3F << 12, _CHECK_RAW_OFFSET, _RESOURCE_LEVEL, (_SLC, _SLC | _DLC)),
    Family.RDNA4: _Generation(0x3F << 12, _CHECK_RAW_OFFSET, _RESOURCE_LEVEL, (_TH_LOAD_NT,)),
}


class Descriptor(NamedTuple):
    base: Pointer
    size: Array


class LaneOffsets(NamedTuple):
    """What can be known of the lanes' offsets alone, which is often worked out before a loop."""

    bytes: Array
    """The offsets are unsigned, as the hardware takes them."""
    wanted: Array | None
    """The lanes whose offset is below `_MOST_BYTES`, or None for all."""
    highest: int
    """The highest offset, leaving out the bit that marks an unwanted lane."""

    @staticmethod
    def of(offsets: Array) -> "LaneOffsets":
        wide = unsigned(offsets).astype(np.int64)
        if (highest := int(wide.max())) < _MOST_BYTES:
            return LaneOffsets(wide, None, highest)
        return LaneOffsets(wide, offsets >= 0, int((offsets & _MOST_BYTES - 1).max()))


def require_plain_policy(op: ir.Operation, chip: Chip) -> None:
    if (aux := integer_attribute(op, "aux")) and aux not in _GENERATIONS[chip.family].nontemporal:
        raise Unsupported(f"aux = {aux} is not a plain or non-temporal load on {chip.name}")


def read_buffer(
    batch: Batch,
    dtype: NumpyType,
    width: int,
    descriptor: Descriptor,
    lanes: LaneOffsets,
    scalar: Array,
) -> Array:
    """Read `width` bytes for each lane, as elements of `dtype`."""
    (memory, base), size = descriptor
    batch.require_same_in_wave(base, "the descriptor's address")
    batch.require_same_in_wave(size, "the descriptor's size")
    batch.require_same_in_wave(scalar, "the scalar offset")
    inside = lanes.wanted
    reach = lanes.highest + int(unsigned(scalar).max()) + width
    if reach > _MOST_BYTES or size.size > 1 or size.item() != _MOST_BYTES:
        inside = _in_range(batch, width, size, lanes.bytes, scalar)
    mask = inside if batch.mask is None else batch.mask if inside is None else batch.mask & inside
    if mask is not None and not mask.any():
        return uniform(0, dtype)
    value = read_bytes(batch, dtype, width, memory, lanes.bytes + (base + scalar), mask)
    if inside is not None:
        value[:, spread(~inside[0], value.shape[1:])] = 0
    return value


def read_bytes(
    batch: Batch,
    dtype: NumpyType,
    width: int,
    memory: GlobalBuffer,
    offset: Array,
    mask: Array | None,
) -> Array:
    """Read `width` bytes from each byte `offset` into a new array of `dtype`."""
    itemsize = memory.dtype.itemsize
    if width % itemsize:
        problem = f"a read of part of an element of {memory.name} is not supported"
        raise Violation(problem, *first_true(batch.active if mask is None else mask)[1:])
    alignment = max(min(width, DWORD), itemsize)
    if int(np.bitwise_or.reduce(offset, axis=None)) % alignment:
        wrong = offset % alignment != 0
        if (wrong := wrong if mask is None else wrong & mask).any():
            at = first_true(wrong)
            byte = spread(offset, wrong.shape)[at]
            problem = f"misaligned read of {memory.name}: byte {byte} is not a multiple of"
            raise Violation(f"{problem} {alignment}", *at[1:])
    access = Access(memory.dtype, width // itemsize, itemsize)
    value = load_global(batch, memory, access, offset >> itemsize.bit_length() - 1, mask)
    return value if dtype == memory.dtype else reinterpret(value, access.items, dtype)


def _in_range(batch: Batch, width: int, size: Array, lane: Array, scalar: Array) -> Array | None:
    """Mark the lanes that every generation finds in range, or return None for all."""
    start = lane + scalar
    inside, outside = start + width <= size, lane >= size
    for wrong, problem in (
        (unsigned(size) > _MOST_BYTES, "a size over 2 GiB is not supported"),
        (scalar < 0, "the scalar offset is negative"),
        (start + width > 2**32, "the sum of the offsets wraps"),
        (~outside & (start >= size), "only the scalar offset takes the access out of range"),
        (~outside & ~inside, "the access is partly in range"),
    ):
        if wrong.any() and (wrong := wrong & batch.active).any():
            wrong, *numbers = np.broadcast_arrays(wrong, lane.astype(np.int32), scalar, size)
            at = first_true(wrong)
            facts = "lane's offset {}, scalar offset {}, size {}".format(*(n[at] for n in numbers))
            raise Violation(f"{problem} ({facts})", *at[1:])
    return None if inside.all() else inside


def _make_descriptor(op: ir.Operation, chip: Chip) -> Meaning:
    require_into_memref(op.operands[0], 1)
    if constant_operand(op, 1, "stride"):
        raise Unsupported("only a stride of 0 is supported")
    flags, generation = constant_operand(op, 3, "flags") % 2**32, _GENERATIONS[chip.family]
    free_bits = _DESTINATION_SELECTS | generation.format_bits | generation.ignored_bits
    if not flags & generation.format_bits or flags & ~free_bits != generation.required_bits:
        raise Unsupported(f"the flags {flags:#x} are not those of a raw buffer on {chip.name}")
    return Pure(lambda base, stride, size, flags: Descriptor(base, size))


def _load(op: ir.Operation, chip: Chip) -> Meaning:
    require_plain_policy(op, chip)
    result = type_of(op.result)
    dtype, width = result.dtype, result.count * result.dtype.itemsize
    if width not in _LOAD_BYTES or dtype.kind == "b" or len(result.shape) > 1:
        raise Unsupported(f"no buffer instruction loads a {op.result.type}")

    def load(batch: Batch, descriptor: Descriptor, lanes: LaneOffsets, scalar: Array) -> Array:
        return read_buffer(batch, dtype, width, descriptor, lanes, scalar)

    return Effect(load, (None, LaneOffsets.of))


RULES: dict[str, Rule] = {
    "rocdl.make.buffer.rsrc": _make_descriptor,
    "rocdl.raw.ptr.buffer.load": _load,
}
