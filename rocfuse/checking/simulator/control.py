"""`scf.if` and `scf.for` as steps that narrow and restore the mask of active threads.

Steps that return a bool are tests, on which the translator hangs a jump.
"""

from dataclasses import dataclass

import numpy as np

from rocfuse.checking.simulator.batch import Batch
from rocfuse.checking.simulator.faults import Violation, first_true
from rocfuse.checking.simulator.values import unsigned
from rocfuse.types.datatypes import Array


@dataclass
class Frame:
    outer_mask: Array | None
    values: tuple[Array, ...] = ()
    """The results for the threads that have already left."""


@dataclass
class _Branch:
    frame: Frame
    condition: Array


@dataclass
class _Loop:
    frame: Frame
    counter: Array
    bound: Array
    step: Array
    is_unsigned: bool


def narrow(batch: Batch, outer: Array | None, condition: Array) -> bool:
    """Keep active those of `outer` that meet the condition. False if there are none."""
    meeting = np.count_nonzero(condition)
    if meeting in (0, condition.size):
        batch.mask = outer
        return bool(meeting)
    mask = condition if outer is None else outer & condition
    # A mask that turns out the same in every workgroup keeps LDS tracking cheap.
    if mask.shape[1] > 1 and (mask == mask[:, :1]).all():
        mask = mask[:, :1]
    batch.mask = mask
    return outer is None or bool(mask.any())


def merge(batch: Batch, frame: Frame, values: tuple[Array, ...]) -> None:
    if frame.values and batch.mask is not None:
        values = tuple(np.where(batch.mask, new, old) for new, old in zip(values, frame.values))
    frame.values = values


def enter_then(batch: Batch, condition: Array) -> bool:
    batch.frames.append(_Branch(Frame(batch.mask), condition))
    return narrow(batch, batch.mask, condition)


def enter_else(batch: Batch) -> bool:
    branch: _Branch = batch.frames[-1]
    return narrow(batch, branch.frame.outer_mask, ~branch.condition)


def yield_from_branch(batch: Batch, *values: Array) -> None:
    merge(batch, batch.frames[-1].frame, values)


def enter_loop(
    is_unsigned: bool, batch: Batch, start: Array, bound: Array, step: Array, *values: Array
) -> None:
    stuck = step == 0 if is_unsigned else step <= 0
    if stuck.any() and (stuck := stuck & batch.active).any():
        raise Violation("the loop's step is not positive", *first_true(stuck)[1:])
    batch.frames.append(_Loop(Frame(batch.mask, values), start, bound, step, is_unsigned))


def loop_continues(batch: Batch) -> bool:
    loop: _Loop = batch.frames[-1]
    if loop.is_unsigned:
        return narrow(batch, batch.mask, unsigned(loop.counter) < unsigned(loop.bound))
    return narrow(batch, batch.mask, loop.counter < loop.bound)


def loop_arguments(batch: Batch) -> Array | tuple[Array, ...]:
    loop: _Loop = batch.frames[-1]
    values = loop.frame.values
    if batch.mask is loop.frame.outer_mask:
        loop.frame.values = ()  # no thread has left, so the body may free them as it goes
    return (loop.counter, *values) if values else loop.counter


def yield_from_loop(batch: Batch, *values: Array) -> bool:
    loop: _Loop = batch.frames[-1]
    merge(batch, loop.frame, values)
    loop.counter = loop.counter + loop.step
    return False


def leave(batch: Batch) -> Array | tuple[Array, ...]:
    frame: Frame = batch.frames.pop().frame
    batch.mask = frame.outer_mask
    return frame.values[0] if len(frame.values) == 1 else frame.values
