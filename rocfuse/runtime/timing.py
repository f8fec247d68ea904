"""Timing a Program on its GPU, as a whole and launch by launch."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from rocfuse.runtime.arguments import RunArguments, Tensors
from rocfuse.runtime.format.manifest import Manifest
from rocfuse.runtime.gpu.driver import DEFAULT_STREAM, Driver, KernelCall
from rocfuse.runtime.gpu.resources import Event, LaunchGraph
from rocfuse.runtime.gpu.tensors import borrow_all
from rocfuse.runtime.program import Program
from rocfuse.support.errors import Error

_LAUNCH_REPEATS = 16
"""Copies of one launch in its graph, so that the cost of starting a graph hardly counts."""
_SAMPLE_SECONDS = 1e-3
_MAX_REPLAYS = 100


@dataclass(frozen=True)
class Timings:
    """Median times. Caches are warm, so the launches need not add up to the whole."""

    gpu: str
    total_seconds: float
    launch_seconds: tuple[float, ...]
    """The time of each launch of `manifest`."""
    manifest: Manifest
    """What ran: the Program at the inputs' shapes, in the form that the GPU can launch."""


def measure(
    program: Program, inputs: Tensors, device: str | None = None, samples: int = 15
) -> Timings:
    """Times graph replays with the GPU's own clock. Copies to and from the host are left out."""
    if device == "sim":
        raise Error('timing needs a GPU; the "sim" device does not model time')
    if samples < 1:
        raise Error(f"timing needs at least one sample, not {samples}")
    call = RunArguments(program.inputs, program.outputs, inputs, None)
    session = program._session(device, call.gpu, DEFAULT_STREAM)
    driver, launcher = session.driver, session.launcher
    borrowed = borrow_all(call, driver, DEFAULT_STREAM)
    plan = program.planner.plan(call.shapes(borrowed))
    with session.exclusive(), session.turn(DEFAULT_STREAM, borrowed.values()):
        launcher.report_faults()
        plan = session.launchable(plan)
        addresses = {name: view.pointer for name, view in borrowed.items()}
        addresses |= session.stage(call, plan.outputs, DEFAULT_STREAM)
        calls = launcher.calls(addresses, session.place(plan, DEFAULT_STREAM))
        total = statistics.median(_replay(driver, calls, samples))
        # In order, because buffers share the workspace: each launch then reads its true inputs.
        each = [statistics.median(sample(driver, [call], samples)) for call in calls]
        if launcher.faults is not None:
            launcher.faults.clear()  # no result of these runs is seen
    return Timings(driver.name, total, tuple(each), plan.manifest)


def sample(driver: Driver, calls: Sequence[KernelCall], samples: int) -> list[float]:
    """Time a launch or two, repeated back to back."""
    times = _replay(driver, [*calls] * _LAUNCH_REPEATS, samples)
    return [seconds / _LAUNCH_REPEATS for seconds in times]


def _replay(driver: Driver, calls: Sequence[KernelCall], samples: int) -> list[float]:
    if not calls:
        return [0.0]
    graph = LaunchGraph(driver, calls)

    def timed(count: int, replays: int) -> list[float]:
        graph.launch(DEFAULT_STREAM)  # keeps the GPU busy while the first sample is queued
        marks = [Event(driver, DEFAULT_STREAM, timed=True)]
        for _ in range(count):
            for _ in range(replays):
                graph.launch(DEFAULT_STREAM)
            marks.append(Event(driver, DEFAULT_STREAM, timed=True))
        driver.host_wait(marks[-1].handle)
        return [driver.elapsed_seconds(a.handle, b.handle) / replays for a, b in pairwise(marks)]

    estimate = max(min(timed(2, 1)), _SAMPLE_SECONDS / _MAX_REPLAYS)
    return timed(samples, max(1, round(_SAMPLE_SECONDS / estimate)))
