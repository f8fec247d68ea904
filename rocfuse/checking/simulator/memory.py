"""Views of memory, and plain loads and stores."""

from rocfuse.checking.simulator.addressing import Access, Region
from rocfuse.checking.simulator.batch import Batch
from rocfuse.checking.simulator.chips import Chip
from rocfuse.checking.simulator.counting import count_global, count_lds
from rocfuse.checking.simulator.faults import Unsupported, Violation
from rocfuse.checking.simulator.global_memory import AddressSpace, GlobalBuffer
from rocfuse.checking.simulator.races import Touch
from rocfuse.checking.simulator.semantics import Effect, Meaning, Rule, integer_attribute
from rocfuse.checking.simulator.values import type_of
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Array

Memory = GlobalBuffer | Region


def count_traffic(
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


def load_global(
    batch: Batch, buffer: GlobalBuffer, access: Access, index: Array, mask: Array | None
) -> Array:
    value = buffer.load(batch, access, index, mask)
    count_traffic(batch, buffer, access, index, mask)
    return value


def touch_lds(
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
            return load_global(batch, memory, access, index, batch.mask)
        touch = touch_lds("read", batch, memory, access, index, batch.mask)
        batch.lds.races.read(touch)
        return batch.lds.load(touch)

    return Effect(load)


def _store(op: ir.Operation, chip: Chip) -> Meaning:
    access = _access(op, op.operands[0], op.operands[1])

    def store(batch: Batch, value: Array, memory: Memory, index: Array) -> None:
        if isinstance(memory, Region):
            touch = touch_lds("write", batch, memory, access, index, batch.mask)
            batch.lds.races.write(touch)
            batch.lds.store(touch, value)
            return
        memory.store(batch, access, index, value)
        count_traffic(batch, memory, access, index, batch.mask, is_write=True)

    return Effect(store)


def _view(op: ir.Operation, chip: Chip) -> Meaning:
    result = type_of(op.result)
    itemsize = result.dtype.itemsize

    def view(batch: Batch, source: Memory | AddressSpace, offset: Array, *extent: Array) -> Memory:
        if isinstance(source, AddressSpace):
            batch.require_same_in_wave(offset, "the address")
            buffer = source.at(offset)
            if not isinstance(buffer, GlobalBuffer) or buffer.dtype != result.dtype:
                raise Violation(f"{buffer.name} is viewed as {result.dtype}, which it is not")
            return buffer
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


RULES: dict[str, Rule] = {
    "memref.load": _load,
    "vector.load": _load,
    "memref.store": _store,
    "vector.store": _store,
    "memref.view": _view,
    "gpu.dynamic_shared_memory": lambda op, chip: Effect(lambda batch: batch.lds.dynamic),
}
