"""The ops that name or access memory."""

import numpy as np

from rocfuse.checking.simulator.addressing import Access, Region
from rocfuse.checking.simulator.batch import Batch
from rocfuse.checking.simulator.chips import Chip
from rocfuse.checking.simulator.counting import count_global, count_lds
from rocfuse.checking.simulator.faults import Unsupported, Violation, first_true
from rocfuse.checking.simulator.global_memory import GlobalBuffer
from rocfuse.checking.simulator.races import Touch
from rocfuse.checking.simulator.semantics import Effect, Meaning, Rule, integer_attribute
from rocfuse.checking.simulator.values import spread, type_of, unsigned
from rocfuse.datatypes import Array
from rocfuse.mlir import ir

Memory = GlobalBuffer | Region


def _count_global(
    batch: Batch,
    buffer: GlobalBuffer,
    access: Access,
    index: Array,
    mask: Array | None,
    is_write: bool = False,
    items: Array | None = None,
) -> None:
    if batch.counters is not None:
        traffic = batch.counters.arguments[buffer.position]
        count_global(traffic, batch, access, index, mask, is_write, items)


def _touch_lds(
    verb: str, batch: Batch, view: Region, access: Access, index: Array, mask: Array | None
) -> Touch:
    touch = batch.lds.touch(verb, view, access, index, mask)
    if batch.counters is not None:
        count_lds(batch.counters, batch, access, touch.address, mask, is_write=verb == "write")
    return touch


def _access(op: ir.Operation, value: ir.Value, memref: ir.Value) -> Access:
    moved = type_of(value)
    if moved.dtype != type_of(memref).dtype or len(moved.shape) > 1:
        raise Unsupported(f"an access to {memref.type} as {value.type} is not supported")
    alignment = integer_attribute(op, "alignment", moved.dtype.itemsize)
    return Access(moved.dtype, moved.count, alignment)


def _load(op: ir.Operation, chip: Chip) -> Meaning:
    access = _access(op, op.result, op.operands[0])

    def load(batch: Batch, memory: Memory, index: Array) -> Array:
        if isinstance(memory, GlobalBuffer):
            value = memory.load(batch, access, index, batch.mask)
            _count_global(batch, memory, access, index, batch.mask)
            return value
        touch = _touch_lds("read", batch, memory, access, index, batch.mask)
        batch.lds.races.read(touch)
        return batch.lds.load(touch)

    return Effect(load)


def _store(op: ir.Operation, chip: Chip) -> Meaning:
    access = _access(op, op.operands[0], op.operands[1])

    def store(batch: Batch, value: Array, memory: Memory, index: Array) -> None:
        if isinstance(memory, Region):
            touch = _touch_lds("write", batch, memory, access, index, batch.mask)
            batch.lds.races.write(touch)
            batch.lds.store(touch, value)
            return
        memory.store(batch, access, index, value)
        _count_global(batch, memory, access, index, batch.mask, is_write=True)

    return Effect(store)


def _view(op: ir.Operation, chip: Chip) -> Meaning:
    result = type_of(op.result)
    itemsize = result.dtype.itemsize

    def view(batch: Batch, source: Memory, offset: Array, *extent: Array) -> Region:
        if not isinstance(source, Region) or any(x.size > 1 for x in (offset, *extent)):
            raise Violation("only a view of LDS that is the same in all threads is supported")
        start, size = offset.item(), (extent[0].item() if extent else result.count) * itemsize
        if start < 0 or start + size > source.bytes:
            raise Violation(
                f"out-of-bounds view of {size} bytes at offset {start} of {source.name} "
                f"({source.bytes} long)"
            )
        if (source.start + start) % itemsize:
            raise Violation(f"misaligned view at offset {start} of {source.name}")
        return source._replace(start=source.start + start, bytes=size)

    return Effect(view)


def _load_matrix(op: ir.Operation, chip: Chip) -> Meaning:
    """Lane 8t + r gives the address of row r of tile t; each lane gets two elements a tile."""
    dtype, tiles = type_of(op.result).dtype, integer_attribute(op, "numTiles")
    if dtype.itemsize != 2 or dtype != type_of(op.operands[0]).dtype or tiles not in (1, 2, 4):
        raise Unsupported("only 1, 2 or 4 tiles of 16-bit elements are supported")
    access = Access(dtype, 8, 16)
    tile, half, lane = np.ix_(range(tiles), range(2), range(32))
    row, column = np.broadcast_arrays(lane // 4, lane % 4 * 2 + half)
    if op.attributes["transpose"].value:
        row, column = column, row
    picks = ((8 * tile + row) * 8 + column).reshape(2 * tiles, 1, 32)

    def load_matrix(batch: Batch, view: Region, index: Array) -> Array:
        batch.whole_waves()
        thread = np.arange(batch.threads)
        mask = batch.mask if tiles == 4 else batch.active & (thread % 32 < 8 * tiles)
        touch = _touch_lds("read", batch, view, access, index, mask)
        batch.lds.races.read(touch, by_whole_wave=True)
        rows = spread(batch.lds.load(touch), (8, *batch.shape[1:]))
        elements = rows.transpose(1, 2, 0).reshape(len(batch.workgroups), -1)
        chosen = (picks + 8 * thread[::32, np.newaxis]).reshape(2 * tiles, -1)
        taken: Array = elements.take(chosen[:, : batch.threads], axis=1, mode="clip")
        return taken.swapaxes(0, 1)

    return Effect(load_matrix)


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
        _count_global(batch, source, access, index, (lengths > 0) & batch.active, items=lengths)
        return value

    def copy(
        batch: Batch, view: Region, to: Array, source: GlobalBuffer, index: Array, *lengths: Array
    ) -> None:
        if lengths and (lengths[0] != count).any():
            value = read_part(batch, source, index, *lengths)
        else:
            value = source.load(batch, access, index, batch.mask)
            _count_global(batch, source, access, index, batch.mask)
        touch = _touch_lds("write", batch, view, access, to, batch.mask)
        batch.lds.start_copy(touch)
        batch.lds.store(touch, value)

    return Effect(copy)


def _close_copy_group(batch: Batch, *tokens: None) -> None:
    batch.lds.close_copy_group(batch.mask)


def _wait(op: ir.Operation, chip: Chip) -> Meaning:
    groups_left = integer_attribute(op, "numGroups")
    return Effect(lambda batch, token: batch.lds.wait_for_copies(groups_left, batch.mask))


RULES: dict[str, Rule] = {
    "memref.load": _load,
    "vector.load": _load,
    "memref.store": _store,
    "vector.store": _store,
    "memref.view": _view,
    "gpu.dynamic_shared_memory": lambda op, chip: Effect(lambda batch: batch.lds.dynamic),
    "nvgpu.ldmatrix": _load_matrix,
    "nvgpu.device_async_copy": _copy_asynchronously,
    "nvgpu.device_async_create_group": lambda op, chip: Effect(_close_copy_group),
    "nvgpu.device_async_wait": _wait,
}
