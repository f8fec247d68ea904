"""Running one case, and judging what it gave."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rocfuse.checking.compare import Expectation, compare
from rocfuse.checking.selftest.bundle import Trial
from rocfuse.runtime.faults import DataError
from rocfuse.runtime.gpu.resources import uses_graphs
from rocfuse.runtime.program import Program
from rocfuse.types.datatypes import Array

_FAULTS_SHOWN = 8


@dataclass(frozen=True)
class Verdict:
    name: str
    status: Literal["passed", "failed", "error"]
    """A case has failed if it gave wrong values. One that gave none is an error."""
    messages: tuple[str, ...] = ()
    launches: int = 0
    values: int = 0
    """How many output elements were held to a bound."""


def judge(name: str, trial: Trial, device: str) -> Verdict:
    program = trial.program
    # Both stay open to the end, so that one's outputs cannot land on the other's right answers.
    with program, trial.unfused or program as unfused:
        outputs, expected = run_regardless(program, trial.inputs, device), trial.expected
        labels = trial.labels or list(program.outputs)
        if trial.unfused is not None:
            expected = list(map(Expectation.exactly, run_regardless(unfused, trial.inputs, device)))
            labels = [f"{label}, with the unfused graph as its reference" for label in labels]
        faults = _faults(labels, outputs, expected, trial.inputs)
        if device != "sim":
            faults += _replay_faults(trial, device, labels, outputs)
    if len(faults) > _FAULTS_SHOWN:
        faults[_FAULTS_SHOWN:] = [f"and {len(faults) - _FAULTS_SHOWN} more"]
    with np.errstate(invalid="ignore"):  # signalling NaNs
        values = sum(int((~x.unconstrained()).sum()) for x in expected)
    launches = len(program.manifest.launches)
    return Verdict(name, "failed" if faults else "passed", tuple(faults), launches, values)


def _replay_faults(
    trial: Trial, device: str, labels: Sequence[str], plain: Sequence[Array]
) -> list[str]:
    """`plain` is from the first run, which launches each kernel. Later runs replay a graph."""

    def differing() -> list[str]:
        again = run_regardless(trial.program, trial.inputs, device)
        return [x for x, a, b in zip(labels, plain, again) if a.tobytes() != b.tobytes()]

    # Other inputs go first, to wipe out the first run's results.
    run_regardless(trial.program, [np.zeros_like(x) for x in trial.inputs], device)
    if not (replayed := differing()):
        return []
    trial.program.close()  # so that the next run is a first one again
    if uses_graphs() and not differing():
        advice = "set ROCFUSE_GRAPHS=0 to run without graphs"
        return [
            f"{x}: a graph replay gave other bits than plain launches; {advice}" for x in replayed
        ]
    return [f"{x}: a second run gave other bits than the first" for x in replayed]


def _faults(
    labels: Sequence[str],
    outputs: Sequence[Array],
    expected: Sequence[Expectation],
    inputs: Sequence[Array],
) -> list[str]:
    faults = []
    for label, output, wanted in zip(labels, outputs, expected, strict=True):
        if mismatch := compare(output, wanted):
            faults.append(f"{label}: {mismatch}")
            if inputs and all(x.shape == output.shape for x in inputs):
                there = ", ".join(str(x[mismatch.index]) for x in inputs)
                faults[-1] += f"; the input there is {there}"
    return faults


def run_regardless(program: Program, inputs: Sequence[Array], device: str = "sim") -> list[Array]:
    """Return the results even after a stray index or a zero divisor, which hard inputs may have."""
    if not program.manifest.checks:
        return program.run(inputs, device)
    plan = program.planner.plan({name: x.shape for name, x in zip(program.inputs, inputs)})
    outputs = [np.empty(x.shape, x.dtype.numpy) for x in plan.outputs.values()]
    with suppress(DataError):
        program.run(inputs, device, outputs=outputs)
    return outputs
