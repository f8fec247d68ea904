"""Names the first link that is missing between two accesses to scratch memory."""

from rocfuse.checking.simulator.ordering import Clock, EventKind, Workgroup, covers

_BARRIER = "no barrier that orders global memory"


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
