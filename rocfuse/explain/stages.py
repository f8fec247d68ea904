"""A Program's stages, and the read-backs, branches and loops between them, in words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from rocfuse.runtime.format.nesting import Call, calls_after, calls_around
from rocfuse.runtime.format.template import Control, Stage


@dataclass(frozen=True)
class StageText:
    number: int
    depth: int
    """How many bodies it lies in."""
    role: str
    """That of the innermost of them, or nothing."""
    ends: tuple[str, ...]
    """What the host does once its launches are queued."""


def stage_texts(stages: Sequence[Stage]) -> list[StageText]:
    return [
        StageText(number, len(calls), role(calls[-1]) if calls else "", (*_ends(stage, number),))
        for number, (stage, calls) in enumerate(zip(stages, calls_around(stages)))
    ]


def caveat(stages: Sequence[Stage]) -> str:
    """Only a run can tell which bodies run, and how often."""
    has_bodies = any(stage.controls for stage in stages)
    return "Totals count every branch, and one trip of every loop." * has_bodies


def role(call: Call) -> str:
    if call.control.kind == "loop":
        return "each trip"
    return "then" if call.body is call.control.bodies[0] else "else"


def heading(control: Control) -> str:
    if control.kind == "if":
        return f"if {control.count}"
    return f"loop of {'at most ' * control.conditional}{control.count} trips"


def _ends(stage: Stage, number: int) -> Iterator[str]:
    for read in stage.reads:
        yield f"read back {read.extent}, {read.what}{_at(read.where)}"
    for control, calls in groupby(calls_after(stage, number), lambda call: call.control):
        bodies = ", else ".join(_numbers(call.stages) for call in calls)
        yield f"{heading(control)}{_at(control.where)}: {bodies}"


def _at(place: str) -> str:
    return f" at {place}" if place else ""


def _numbers(stages: range) -> str:
    return f"stages {stages[0]}-{stages[-1]}" if len(stages) > 1 else f"stage {stages.start}"
