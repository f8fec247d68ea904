"""Flags, and the atomics and fences with which workgroups signal each other through them."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rocfuse.checking.simulator.addressing import Access, Region, checked_index
from rocfuse.checking.simulator.batch import Batch
from rocfuse.checking.simulator.chips import Chip
from rocfuse.checking.simulator.faults import Unsupported, first_true
from rocfuse.checking.simulator.ordering import Clock, Event, EventKind, join
from rocfuse.checking.simulator.pointers import Pointer, is_into_memref
from rocfuse.checking.simulator.semantics import (
    Effect,
    Meaning,
    Rule,
    integer_attribute,
)
from rocfuse.checking.simulator.values import FLAG, spread, type_of
from rocfuse.checking.simulator.waiting import Stall, note_poll
from rocfuse.mlir import ir
from rocfuse.runtime.format.manifest import ALIGNMENT
from rocfuse.types.datatypes import Array

# The values of the LLVM dialect's enumerations.
_MONOTONIC, _ACQUIRE, _RELEASE, _ACQ_REL = 2, 4, 5, 6
_ADD = 1

_ONE_FLAG = Access(FLAG, 1, FLAG.itemsize)
_WORD = np.dtype(np.int64)
_ONE_WORD = Access(FLAG, 2, _WORD.itemsize)


class CounterBuffer:
    """Counters that are zero before and after a launch."""

    def __init__(self, name: str, data: Array) -> None:
        self.name = name
        self.region = Region(name, 0, data.nbytes, ALIGNMENT)
        self.values = data
        self.clocks: dict[int, Clock] = {}
        """What the updates of each counter have released."""
        self.changed_by: dict[int, set[int]] = {}
        self.changes = 0

    @cached_property
    def words(self) -> Array:
        """View pairs of flags as words, which carry values but order no other access."""
        return self.values[: self.values.size // 2 * 2].view(_WORD)

    @cached_property
    def word_writers(self) -> Array:
        """The workgroup that last stored each word, or -1."""
        return np.full(self.words.size, -1)


class _Order(NamedTuple):
    acquires: bool
    releases: bool


def _order(op: ir.Operation) -> _Order:
    ordering = integer_attribute(op, "ordering")
    if ordering not in (_MONOTONIC, _ACQUIRE, _RELEASE, _ACQ_REL):
        raise Unsupported("the ordering must be monotonic, acquire, release or acq_rel")
    return _Order(ordering in (_ACQUIRE, _ACQ_REL), ordering in (_RELEASE, _ACQ_REL))


def _spans_device(op: ir.Operation, chip: Chip) -> bool:
    scope = op.attributes["syncscope"].value if "syncscope" in op.attributes else ""
    device, *narrower = (
        ("device", "cluster", "block") if chip.is_nvidia else ("agent", "workgroup", "wavefront")
    )
    if scope not in ("", device, *narrower, "singlethread"):
        raise Unsupported(f'{chip.name} has no syncscope "{scope}"')
    return scope in ("", device)


def _fence(op: ir.Operation, chip: Chip) -> Meaning:
    acquires, releases = _order(op)
    wide = _spans_device(op, chip)
    kinds = [EventKind.ACQUIRE if wide else EventKind.NARROW_ACQUIRE] * acquires
    kinds += [EventKind.RELEASE if wide else EventKind.NARROW_RELEASE] * releases

    def fence(batch: Batch) -> None:
        time = batch.ordering.tick()
        for group, threads in enumerate(spread(batch.active, batch.shape)[0]):
            if threads.any():
                for kind in kinds:
                    batch.clocks_of(group).fence(Event(time, kind, threads))
        if batch.is_resident:
            raise Stall("fences go round for ever", *first_true(batch.active)[1:])

    return Effect(fence)


def _atomic_order(op: ir.Operation, chip: Chip) -> _Order:
    if type_of(op.result).dtype != FLAG or type_of(op.result).shape:
        raise Unsupported("a flag is an i32")
    if not _spans_device(op, chip):
        raise Unsupported("an atomic on a flag must have the device's scope")
    return _order(op)


def _require_flags(pointer: ir.Value) -> None:
    if is_into_memref(pointer):
        raise Unsupported("only an access to flags is supported, and this points into a memref")


def _checked_flags(verb: str, batch: Batch, pointer: Pointer, access: Access) -> Array:
    index = pointer.offset // FLAG.itemsize
    return checked_index(verb, pointer.memory.region, access, index, batch.mask)


def _each_thread(verb: str, batch: Batch, pointer: Pointer) -> Iterator[tuple[int, int, int]]:
    """The group, thread and flag of each active thread, in the order in which they take turns."""
    offsets = _checked_flags(verb, batch, pointer, _ONE_FLAG)
    groups, threads = np.nonzero(spread(batch.active, batch.shape)[0])
    offsets = spread(offsets, batch.shape)[0, groups, threads]
    return zip(groups.tolist(), threads.tolist(), offsets.tolist())


def _poll(batch: Batch, group: int, thread: int, flags: CounterBuffer, offset: int) -> None:
    by_others = any(n != batch.workgroups[group] for n in flags.changed_by.get(offset, ()))
    note_poll(batch, group, thread, f"flag {offset} of {flags.name}", by_others)


def _add(op: ir.Operation, chip: Chip) -> Meaning:
    _require_flags(op.operands[0])
    if integer_attribute(op, "bin_op") != _ADD:
        raise Unsupported("only an atomic add is supported")
    acquires, releases = _atomic_order(op, chip)

    def add(batch: Batch, pointer: Pointer, amounts: Array) -> Array:
        old, amounts = np.zeros(batch.shape, FLAG), spread(amounts, batch.shape)
        time, flags = batch.ordering.tick(), pointer.memory
        for group, thread, offset in _each_thread("update", batch, pointer):
            workgroup = batch.clocks_of(group)
            clock = flags.clocks.get(offset, {})
            workgroup.receive(thread, clock, acquires)
            flags.clocks[offset] = join(clock, workgroup.send(time, thread, releases))
            old[0, group, thread] = flags.values[offset]
            if amount := amounts[0, group, thread]:
                flags.values[offset] += amount
                flags.changed_by.setdefault(offset, set()).add(workgroup.number)
                flags.changes += 1
            else:
                _poll(batch, group, thread, flags, offset)
        return old

    return Effect(add)


def _load(op: ir.Operation, chip: Chip) -> Meaning:
    _require_flags(op.operands[0])
    if not integer_attribute(op, "ordering"):
        raise Unsupported("a load of a flag must be atomic")
    if type_of(op.result).dtype == _WORD:
        _require_relaxed_word(op, op.result, chip)
        return Effect(_load_word)
    acquires, _ = _atomic_order(op, chip)

    def load(batch: Batch, pointer: Pointer) -> Array:
        values, flags = np.zeros(batch.shape, FLAG), pointer.memory
        for group, thread, offset in _each_thread("read", batch, pointer):
            workgroup = batch.clocks_of(group)
            workgroup.receive(thread, flags.clocks.get(offset, {}), acquires)
            values[0, group, thread] = flags.values[offset]
            _poll(batch, group, thread, flags, offset)
        return values

    return Effect(load)


def _store(op: ir.Operation, chip: Chip) -> Meaning:
    _require_flags(op.operands[1])
    _require_relaxed_word(op, op.operands[0], chip)
    return Effect(_store_word)


def _require_relaxed_word(op: ir.Operation, word: ir.Value, chip: Chip) -> None:
    is_word = type_of(word).dtype == _WORD and not type_of(word).shape
    if not is_word or integer_attribute(op, "ordering") != _MONOTONIC:
        raise Unsupported("only a monotonic atomic access to an i64 word is supported")
    if not _spans_device(op, chip):
        raise Unsupported("an atomic on a word must have the device's scope")


def _words_at(verb: str, batch: Batch, pointer: Pointer) -> tuple[Array, Array]:
    """Return each thread's word, and whether the thread is active."""
    offsets = _checked_flags(verb, batch, pointer, _ONE_WORD)
    return spread(offsets, batch.shape) // 2, spread(batch.active, batch.shape)


def _load_word(batch: Batch, pointer: Pointer) -> Array:
    flags, (words, active) = pointer.memory, _words_at("read", batch, pointer)
    writers = flags.word_writers[words]
    by_others = active & (writers >= 0) & (writers != batch.workgroups[:, np.newaxis])
    _, group, thread = first_true(by_others if by_others.any() else active)
    word = f"word {words[0, group, thread]} of {flags.name}"
    note_poll(batch, group, thread, word, bool(by_others.any()))
    values: Array = flags.words[words]
    return values


def _store_word(batch: Batch, values: Array, pointer: Pointer) -> None:
    flags, (words, active) = pointer.memory, _words_at("write", batch, pointer)
    flags.words[words[active]] = spread(values, batch.shape)[active]
    flags.word_writers[words[active]] = batch.workgroups[np.nonzero(active)[1]]
    flags.changes += 1


RULES: dict[str, Rule] = {
    "llvm.fence": _fence,
    "llvm.atomicrmw": _add,
    "llvm.load": _load,
    "llvm.store": _store,
}
