"""Which branches and loop bodies each stage of a template lies in."""

from collections.abc import Sequence
from dataclasses import dataclass

from rocfuse.runtime.format.template import Body, Control, Stage


@dataclass(frozen=True, eq=False)
class Call:
    """A body, as a branch or a loop calls it."""

    control: Control
    body: Body
    stages: range


def calls_after(stage: Stage, number: int) -> list[Call]:
    calls, start = [], number + 1
    for control in stage.controls:
        for body in control.bodies:
            calls.append(Call(control, body, range(start, start + body.stages)))
            start += body.stages
    return calls


def calls_around(stages: Sequence[Stage]) -> list[list[Call]]:
    """For each stage, the calls that lead to it, from the outermost in."""
    around: list[list[Call]] = [[] for _ in stages]
    for number, stage in enumerate(stages):
        for call in calls_after(stage, number):
            for inner in call.stages:
                around[inner].append(call)
    return around
