"""Asynchronous copies from global memory to LDS: `cp.async`, and AMD's loads straight to LDS."""

import numpy as np

from rocfuse.checking.simulator.addressing import Access, Region
from rocfuse.checking.simulator.batch import Batch
from rocfuse.checking.simulator.buffers import (
    DWORD,
    Descriptor,
    LaneOffsets,
    read_buffer,
    read_bytes,
    require_plain_policy,
)
from rocfuse.checking.simulator.chips import Chip, Family
from rocfuse.checking.simulator.counting import count_lds
from rocfuse.checking.simulator.faults import Unsupported, Violation, first_true
from rocfuse.checking.simulator.global_memory import GlobalBuffer
from rocfuse.checking.simulator.memory import count_traffic, load_global, touch_lds
from rocfuse.checking.simulator.pointers import Pointer, require_into_memref
from rocfuse.checking.simulator.semantics import (
    Effect,
    Meaning,
    Rule,
    constant_operand,
    integer_attribute,
)
from rocfuse.checking.simulator.values import type_of, unsigned
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Array

_BYTE = np.dtype(np.int8)
_DIRECT_LOAD_BYTES = {Family.CDNA2: (4,), Family.CDNA3: (4,), Family.CDNA4: (4, 16)}


def _copy_asynchronously(op: ir.Operation, chip: Chip) -> Meaning:
    dtype, count = type_of(op.operands[0]).dtype, integer_attribute(op, "dstElements")
    access = Access(dtype, count, count * dtype.itemsize)
    if access.bytes not in (4, 8, 16):
        raise Unsupported("an asynchronous copy moves 4, 8 or 16 bytes")

    def read_part(batch: Batch, source: GlobalBuffer, index: Array, lengths: Array) -> Array:
        if (wrong := (unsigned(lengths) > count) & batch.active).any():
            raise Violation(f"srcElements is not from 0 to {count}", *first_true(wrong)[1:])
        value = np.zeros((*batch.shape[1:], count), dtype).transpose(2, 0, 1)
        for length in range(1, count + 1):
            if (mask := (lengths == length) & batch.active).any():
                part = Access(dtype, length, access.alignment)
                np.copyto(value[:length], source.load(batch, part, index, mask), where=mask)
        count_traffic(batch, source, access, index, (lengths > 0) & batch.active, items=lengths)
        return value

    def copy(
        batch: Batch, view: Region, to: Array, source: GlobalBuffer, index: Array, *lengths: Array
    ) -> None:
        if lengths and (lengths[0] != count).any():
            value = read_part(batch, source, index, *lengths)
        else:
            value = load_global(batch, source, access, index, batch.mask)
        touch = touch_lds("write", batch, view, access, to, batch.mask)
        batch.lds.start_copy(touch)
        batch.lds.store(touch, value)

    return Effect(copy)


def _require_direct_loads(chip: Chip) -> None:
    if chip.family not in _DIRECT_LOAD_BYTES:
        raise Unsupported(f"loads straight to LDS are not supported on {chip.name}")


def _check_direct_load(op: ir.Operation, chip: Chip, width: int, immediate: int) -> None:
    _require_direct_loads(chip)
    if width not in _DIRECT_LOAD_BYTES[chip.family]:
        raise Unsupported(
            f"a load of {width} bytes straight to LDS is not supported on {chip.name}"
        )
    if immediate:
        raise Unsupported("only an immediate offset of 0 is supported")
    require_plain_policy(op, chip)
    require_into_memref(op.operands[1], 3)


def _write_by_lane(batch: Batch, lds: Pointer, width: int, value: Array) -> None:
    """A wave names one place in LDS, and its lanes' bytes follow each other from there."""
    batch.require_same_in_wave(lds.offset, "the pointer to LDS")
    index = lds.offset + batch.lanes * width
    touch = batch.lds.touch("write", lds.memory, Access(_BYTE, width, DWORD), index, batch.mask)
    if batch.counters is not None:
        whole = Access(_BYTE, width, width)
        count_lds(batch.counters, batch, whole, touch.address, batch.mask, is_write=True)
    batch.lds.start_copy(touch)
    batch.lds.store(touch, value)


def _load_buffer_to_lds(op: ir.Operation, chip: Chip) -> Meaning:
    width = constant_operand(op, 2, "size")
    _check_direct_load(op, chip, width, constant_operand(op, 5, "immediate offset"))

    def copy(
        batch: Batch,
        descriptor: Descriptor,
        lds: Pointer,
        size: Array,
        lanes: LaneOffsets,
        scalar: Array,
        immediate: Array,
    ) -> None:
        value = read_buffer(batch, _BYTE, width, descriptor, lanes, scalar)
        _write_by_lane(batch, lds, width, value)

    return Effect(copy, (None, None, None, LaneOffsets.of))


def _load_global_to_lds(op: ir.Operation, chip: Chip) -> Meaning:
    width = integer_attribute(op, "size")
    _check_direct_load(op, chip, width, integer_attribute(op, "offset"))
    require_into_memref(op.operands[0], 1)

    def copy(batch: Batch, source: Pointer, lds: Pointer) -> None:
        value = read_bytes(batch, _BYTE, width, source.memory, source.offset, batch.mask)
        _write_by_lane(batch, lds, width, value)

    return Effect(copy)


def _close_group(op: ir.Operation, chip: Chip) -> Meaning:
    if not chip.is_nvidia:
        _require_direct_loads(chip)
    return Effect(lambda batch, *tokens: batch.lds.close_copy_group(batch.mask))


def _wait(op: ir.Operation, chip: Chip) -> Meaning:
    if not chip.is_nvidia:
        _require_direct_loads(chip)
    groups_left = integer_attribute(op, "numGroups" if chip.is_nvidia else "count")
    return Effect(lambda batch, *token: batch.lds.wait_for_copies(groups_left, batch.mask))


RULES: dict[str, Rule] = {
    "nvgpu.device_async_copy": _copy_asynchronously,
    "rocdl.raw.ptr.buffer.load.async.lds": _load_buffer_to_lds,
    "rocdl.global.load.async.lds": _load_global_to_lds,
    **dict.fromkeys(("nvgpu.device_async_create_group", "rocdl.asyncmark"), _close_group),
    **dict.fromkeys(("nvgpu.device_async_wait", "rocdl.wait.asyncmark"), _wait),
}
