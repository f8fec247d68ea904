"""A buffer through which threads and workgroups hand each other values."""

from typing import NamedTuple

import numpy as np

from rocfuse.checking.simulator.addressing import Access, Runs, checked_index
from rocfuse.checking.simulator.batch import Batch, coordinates
from rocfuse.checking.simulator.faults import Violation
from rocfuse.checking.simulator.global_memory import GlobalBuffer, lazy_zeros
from rocfuse.checking.simulator.ordering import Clock, EventKind, Workgroup, covers
from rocfuse.checking.simulator.values import spread
from rocfuse.types.datatypes import Array

# Who made an access is `workgroup * (threads + 1) + thread`. The thread after the last stands for
# several threads, and that thread of workgroup -1 for several workgroups.
_SEVERAL_WORKGROUPS = -1
_BARRIER = "no barrier that orders global memory"


class Touches(NamedTuple):
    """One entry for each element that each active thread accesses."""

    offsets: Array
    groups: Array
    """The position in the batch of each entry's workgroup."""
    threads: Array
    who: Array


class Record:
    """The last access of one kind to each element. A time of 0 means none."""

    def __init__(self, size: int, past_tense: str) -> None:
        self.who = lazy_zeros(size, np.dtype(np.int64))
        self.times = lazy_zeros(size, np.dtype(np.int64))
        self.past_tense = past_tense


class ScratchBuffer(GlobalBuffer):
    def __init__(self, name: str, position: int, data: Array, written: Array | None) -> None:
        self._has_value = lazy_zeros(data.size, np.dtype(np.bool_)) if written is None else written
        super().__init__(name, position, data, self._has_value, is_output=False)
        self._writes = Record(data.size, "wrote")
        self._reads = Record(data.size, "read")

    def load(self, batch: Batch, access: Access, index: Array, mask: Array | None) -> Array:
        value = super().load(batch, access, index, mask)
        touches = touches_of(batch, access, index, mask)
        self._require_order(batch, "read", touches, self._writes)
        self._record_reads(batch, touches)
        return value

    def store(self, batch: Batch, access: Access, index: Array, value: Array) -> None:
        index = checked_index("write", self._region, access, index, batch.mask)
        touches = touches_of(batch, access, index, batch.mask)
        self._require_order(batch, "write", touches, self._writes)
        self._require_order(batch, "write", touches, self._reads)
        offsets = touches.offsets
        self._writes.who[offsets] = touches.who
        self._writes.times[offsets] = batch.ordering.now
        if (self._writes.who[offsets] != touches.who).any():
            self._require_order(batch, "write", touches, self._writes)
        self._reads.times[offsets] = 0
        self._has_value[offsets] = True
        values = spread(value, (access.items, *batch.shape[1:]))
        active = spread(batch.active, batch.shape)[0]
        Runs(spread(index, batch.shape)[0][active], access.items).write(
            self._data, values[:, active]
        )

    def _record_reads(self, batch: Batch, touches: Touches) -> None:
        """An earlier read that is ordered before this one need not be remembered."""
        record, offsets, who = self._reads, touches.offsets, touches.who.copy()
        rivalled = _unordered(batch, touches, record)
        who[rivalled] = _both(batch, who[rivalled], record.who[offsets[rivalled]])
        record.who[offsets] = who
        record.times[offsets] = batch.ordering.now
        if (shared := record.who[offsets] != who).any():
            offsets = offsets[shared]
            who = _both(batch, who[shared], record.who[offsets])
            record.who[offsets] = who
            record.who[offsets[who == _SEVERAL_WORKGROUPS]] = _SEVERAL_WORKGROUPS

    def _require_order(self, batch: Batch, verb: str, touches: Touches, record: Record) -> None:
        if not (wrong := _unordered(batch, touches, record)).any():
            return
        offset, group, thread, _ = (int(column[wrong.argmax()]) for column in touches)
        workgroup, other = divmod(int(record.who[offset]), batch.threads + 1)
        problem = f"race: {verb} of offset {offset} of {self.name}, which "
        if workgroup < 0:
            raise Violation(f"{problem}several workgroups read in this launch", group, thread)
        who = "several threads" if other == batch.threads else f"thread {other}"
        earlier = batch.ordering.workgroup(workgroup)
        later = batch.clocks_of(group)
        why = missing_link(earlier, other, int(record.times[offset]), later, thread)
        problem += f"{who} of workgroup {coordinates(workgroup, batch.grid)} {record.past_tense}"
        raise Violation(f"{problem}: {why}", group, thread)


def touches_of(batch: Batch, access: Access, index: Array, mask: Array | None) -> Touches:
    active = np.ones(batch.shape, np.bool_) if mask is None else spread(mask, batch.shape)
    groups, threads = np.nonzero(active[0])
    starts = spread(index, batch.shape)[0, groups, threads]
    who = batch.workgroups[groups] * (batch.threads + 1) + threads
    offsets = np.add.outer(starts, np.arange(access.items)).ravel()
    return Touches(offsets, *(column.repeat(access.items) for column in (groups, threads, who)))


def _unordered(batch: Batch, touches: Touches, record: Record) -> Array:
    """Mark the touches that are not ordered after the recorded access to their element."""
    times, who = record.times[touches.offsets], record.who[touches.offsets]
    wrong: Array = (times != 0) & (who != touches.who)
    doubtful = np.flatnonzero(wrong & (who != _SEVERAL_WORKGROUPS))
    if not doubtful.size:
        return wrong
    pairs = who[doubtful] // (batch.threads + 1) * len(batch.workgroups) + touches.groups[doubtful]
    by_pair = pairs.argsort(kind="stable")
    for at in np.split(doubtful[by_pair], np.flatnonzero(np.diff(pairs[by_pair])) + 1):
        workgroups, others = np.divmod(who[at], batch.threads + 1)
        later = batch.clocks_of(touches.groups[at[0]])
        wrong[at] = ~later.knows(touches.threads[at], int(workgroups[0]), others, times[at])
    return wrong


def _both(batch: Batch, some: Array, others: Array) -> Array:
    """Merge two different readers of an element into one entry that means several."""
    stride = batch.threads + 1
    several_threads = some // stride * stride + batch.threads
    return np.where(some // stride == others // stride, several_threads, _SEVERAL_WORKGROUPS)


def missing_link(earlier: Workgroup, other: int, time: int, later: Workgroup, thread: int) -> str:
    """Say why `thread` of `later` does not follow what `other` of `earlier` did at `time`."""

    def is_in(clock: Clock) -> bool:
        return bool(covers(clock, earlier.number, other, time))

    if earlier is later:
        return f"there is {_BARRIER} between them"
    if is_in(later.received.of_any()) and not is_in(later.received.of(thread)):
        return f"this workgroup has {_BARRIER} between its atomic and this thread's acquire fence"
    if is_in(later.acquired.of_any()):
        if later.fences_cover_others:
            return f"there is {_BARRIER} after the other thread's acquire fence"
        return "this thread has no acquire fence of its own, which each thread needs on AMD"
    if is_in(later.received.of(thread)):
        return _missing_acquire(later, thread, time)
    if is_in(earlier.sent):
        return "no chain of atomics on one counter leads from that workgroup to this one"
    return _missing_release(earlier, other, time)


def _missing_acquire(workgroup: Workgroup, thread: int, time: int) -> str:
    kinds = [e.kind for e in workgroup.history if e.time > time and e.threads[thread]]
    if EventKind.NARROW_ACQUIRE in kinds:
        return "this workgroup's acquire fence has a scope narrower than the device"
    if EventKind.ACQUIRE in kinds:
        return "this thread's acquire fence is not after the atomic and a barrier that follows it"
    return "this workgroup has no acquire fence after its atomic"


def _missing_release(workgroup: Workgroup, thread: int, time: int) -> str:
    events = [event for event in workgroup.history if event.time > time]
    kinds = [event.kind for event in events]
    if EventKind.ATOMIC not in kinds:
        return "that workgroup has updated no counter since"
    events = events[: kinds.index(EventKind.ATOMIC)]
    if not (releases := [event.threads for event in events if event.kind is EventKind.RELEASE]):
        if any(event.kind is EventKind.NARROW_RELEASE for event in events):
            return "that workgroup's release fence has a scope narrower than the device"
        return "that workgroup has no release fence between the access and its atomic"
    if any(threads[thread] if thread < len(threads) else threads.all() for threads in releases):
        return f"that workgroup has {_BARRIER} between its release fence and its atomic"
    if workgroup.fences_cover_others:
        return f"that workgroup has {_BARRIER} between the access and its release fence"
    return "that thread has no release fence of its own, which each thread needs on AMD"
