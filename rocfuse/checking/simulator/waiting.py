"""`scf.while`, the only op that can wait, as steps like those of `control`."""

from dataclasses import dataclass

from rocfuse.checking.simulator.batch import Batch
from rocfuse.checking.simulator.control import Frame, merge, narrow
from rocfuse.checking.simulator.faults import Violation, first_true
from rocfuse.types.datatypes import Array

MOST_ROUNDS = 2**16
_NOT_RESIDENT = "the launch is not cooperative, so no other workgroup is sure to be running"


class Stall(Violation):
    """A poll or a fence gives other workgroups a turn. It is a fault if that never ends."""


@dataclass
class _While:
    frame: Frame
    arguments: tuple[Array, ...]
    rounds: int = 0
    poll: tuple[int, int, str] | None = None
    """The group, thread and flag of this round's last poll."""


def note_poll(batch: Batch, group: int, thread: int, flag: str, changed_by_others: bool) -> None:
    for loop in batch.frames:
        if isinstance(loop, _While):
            # That the other workgroup has already run is only the luck of this order.
            if changed_by_others and not batch.is_resident:
                problem = f"a wait for {flag}, which another workgroup sets, could hang"
                raise Violation(f"{problem}: {_NOT_RESIDENT}", group, thread)
            loop.poll = group, thread, flag


def enter(batch: Batch, *values: Array) -> None:
    batch.frames.append(_While(Frame(batch.mask), values))


def before_arguments(batch: Batch) -> Array | tuple[Array, ...]:
    loop: _While = batch.frames[-1]
    return loop.arguments[0] if len(loop.arguments) == 1 else loop.arguments


def continues(batch: Batch, condition: Array, *values: Array) -> bool:
    merge(batch, batch.frames[-1].frame, values)
    return narrow(batch, batch.mask, condition)


def after_arguments(batch: Batch) -> Array | tuple[Array, ...]:
    frame: Frame = batch.frames[-1].frame
    return frame.values[0] if len(frame.values) == 1 else frame.values


def end_round(batch: Batch, *values: Array) -> None:
    loop: _While = batch.frames[-1]
    loop.arguments = values
    loop.rounds += 1
    if loop.rounds > MOST_ROUNDS:
        problem = f"the loop is taken to be endless after {MOST_ROUNDS} rounds"
        raise Violation(problem, *first_true(batch.active)[1:])
    if loop.poll is not None:
        (group, thread, flag), loop.poll = loop.poll, None
        if batch.is_resident:
            raise Stall(f"a wait for {flag} hangs: no workgroup can end it", group, thread)
        raise Stall(f"a wait for {flag} could hang: {_NOT_RESIDENT}", group, thread)


def repeat(batch: Batch) -> bool:
    return False
