"""Which accesses to scratch memory are ordered before which, by fences, barriers and atomics.

Time counts a launch's synchronizing ops. What a thread knows of the past is a vector clock, which
travels from a release fence to an atomic, along one counter to another atomic, and on to an
acquire fence. Barriers carry it between the threads of a workgroup.
"""

import enum
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from rocfuse.checking.simulator.chips import Chip
from rocfuse.types.datatypes import Array

Clock = Mapping[int, Array]
"""A time for each thread, by workgroup: its earlier accesses are known. Never mutate one."""


def join(*clocks: Clock) -> Clock:
    """Clocks share their arrays where they can, which keeps those of many workgroups cheap."""
    largest, *others = sorted(clocks, key=len, reverse=True) or [{}]
    joined = largest
    for clock in (x for x in others if x is not largest):
        known = joined.get
        differing = ((n, times) for n, times in clock.items() if known(n) is not times)
        later = {n: _later(known(n), times) for n, times in differing}
        if any(known(n) is not times for n, times in later.items()):
            joined = {**joined, **later}
    return joined


def _later(known: Array | None, times: Array) -> Array:
    if known is not None and (times <= known).all():
        return known
    return times if known is None or (known <= times).all() else np.maximum(known, times)


class Knowledge:
    """A clock for each thread of a workgroup, held as the few that sets of threads were given."""

    def __init__(self) -> None:
        self._given: dict[bytes, Clock] = {}

    def __iter__(self) -> Iterator[tuple[Array, Clock]]:
        return ((np.frombuffer(key, np.bool_), clock) for key, clock in self._given.items())

    def add(self, threads: Array, clock: Clock) -> None:
        if clock and threads.any():
            key = threads.tobytes()
            self._given[key] = join(self._given.get(key, {}), clock)

    def learn(self, threads: Array, source: "Knowledge") -> None:
        for holders, clock in source:
            self.add(threads & holders, clock)

    def of(self, thread: int) -> Clock:
        return join(*(clock for holders, clock in self if holders[thread]))

    def of_any(self) -> Clock:
        return join(*self._given.values())

    def share(self, everyone: Array) -> None:
        clock, self._given = self.of_any(), {}
        self.add(everyone, clock)


class EventKind(enum.Enum):
    RELEASE = enum.auto()
    ACQUIRE = enum.auto()
    NARROW_RELEASE = enum.auto()
    NARROW_ACQUIRE = enum.auto()
    ATOMIC = enum.auto()


class Event(NamedTuple):
    time: int
    kind: EventKind
    threads: Array


class Workgroup:
    """What one workgroup's threads have released, received and acquired."""

    def __init__(self, number: int, threads: int, fences_cover_others: bool) -> None:
        self.number = number
        self.fences_cover_others = fences_cover_others
        """Whether one thread's fence serves those on the other side of a barrier."""
        self.last_barrier = 0
        self.received = Knowledge()
        self.acquired = Knowledge()
        self.sent: Clock = {}
        self.history: list[Event] = []
        """This is kept only to explain what a race lacks."""
        self._released = Knowledge()
        self._released_at = np.zeros(threads, np.int64)
        """When each thread last released its own accesses."""
        self._everyone = np.ones(threads, np.bool_)

    def pass_barrier(self, time: int) -> None:
        self.last_barrier = time
        self._released.add(self._everyone, {self.number: self._released_at})
        self._released.share(self._everyone)
        self.received.share(self._everyone)
        if self.fences_cover_others:
            self.acquired.share(self._everyone)

    def retire(self, threads: Array) -> None:
        """These threads make no accesses, so they need no fences."""
        self._released_at = np.where(threads, np.iinfo(np.int64).max, self._released_at)

    def fence(self, event: Event) -> None:
        self.history.append(event)
        if event.kind is EventKind.ACQUIRE:
            self.acquired.learn(event.threads, self.received)
        elif event.kind is EventKind.RELEASE:
            self._released_at = np.where(event.threads, event.time, self._released_at)
            self._released.learn(event.threads, self.acquired)
            self._released.add(event.threads, self._neighbours())

    def send(self, time: int, thread: int, releases: bool) -> Clock:
        """Return what an atomic update leaves with its counter."""
        alone = self._only(thread)
        clocks = [self._released.of(thread)]
        if self._released_at[thread]:
            clocks.append({self.number: self._released_at * alone})
        if releases:
            self.history.append(Event(time, EventKind.RELEASE, alone))
            clocks += [{self.number: time * alone}, self.acquired.of(thread), self._neighbours()]
        self.history.append(Event(time, EventKind.ATOMIC, alone))
        message = join(*clocks)
        self.sent = join(self.sent, message)
        return message

    def receive(self, thread: int, message: Clock, acquires: bool) -> None:
        self.received.add(self._only(thread), message)
        if acquires:
            self.acquired.add(self._only(thread), message)

    def knows(self, threads: Array, other: int, others: Array, times: Array) -> Array:
        """Whether each of `threads` is ordered after an access by a thread of workgroup `other`.

        In `others`, the number after the last thread's stands for all of them.
        """
        known: Array = np.zeros(len(threads), np.bool_)
        if other == self.number:
            known = (threads == others) | (times < self.last_barrier)
        for holders, clock in self.acquired:
            known |= holders[threads] & covers(clock, other, others, times)
        return known

    def _neighbours(self) -> Clock:
        """The accesses of other threads that a release takes along."""
        if not self.fences_cover_others:
            return {}
        return {self.number: self.last_barrier * self._everyone}

    def _only(self, thread: int) -> Array:
        alone: Array = np.arange(len(self._everyone)) == thread
        return alone


def covers(clock: Clock, workgroup: int, threads: Array | int, times: Array | int) -> Array:
    if workgroup not in clock:
        return np.zeros(np.shape(times), np.bool_)
    known = clock[workgroup]
    covered: Array = times < np.append(known, known.min())[threads]
    return covered


class Ordering:
    """The clocks of one launch."""

    def __init__(self, chip: Chip, threads: int) -> None:
        self.now = 1
        self._chip = chip
        self._threads = threads
        self._workgroups: dict[int, Workgroup] = {}

    def tick(self) -> int:
        self.now += 1
        return self.now

    def end(self, number: int) -> None:
        """Keep only what explains a race, since each of its clocks may name every workgroup."""
        if (ended := self._workgroups.pop(number, None)) is not None:
            kept = self.workgroup(number)
            kept.history = ended.history
            kept.sent = {number: ended.sent[number]} if number in ended.sent else {}

    def workgroup(self, number: int) -> Workgroup:
        if number not in self._workgroups:
            self._workgroups[number] = Workgroup(number, self._threads, self._chip.is_nvidia)
        return self._workgroups[number]
