"""Timing a Program on its GPU, as a whole and launch by launch."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from rocfuse.runtime.arguments import RunArguments, Tensors
from rocfuse.runtime.format.manifest import Manifest
from rocfuse.runtime.gpu.driver import DEFAULT_STREAM, Driver, KernelCall
from rocfuse.runtime.gpu.resources import Event, LaunchGraph
from rocfuse.runtime.gpu.session import GpuMachine, Session
from rocfuse.runtime.interpreter import interpret
from rocfuse.runtime.program import Program
from rocfuse.runtime.shapes.planner import Planner
from rocfuse.runtime.shapes.resolving import LaunchList
from rocfuse.runtime.state import turn_of
from rocfuse.support.errors import Error

_LAUNCH_REPEATS = 16
"""Copies of one launch in its graph, so that the cost of starting a graph hardly counts."""
_SAMPLE_SECONDS = 1e-3
_MAX_REPLAYS = 100
_WARM_UP_RUNS = 3
"""The first grows the workspace, and a graph is made when its addresses come a second time."""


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
    if samples < 1:
        raise Error(f"timing needs at least one sample, not {samples}")
    with rehearsal(program, inputs, device) as (session, run):
        times, recorder = _whole(session, run, program.planner, samples)
        # In order, because buffers share the workspace: each launch then reads its true inputs.
        driver = session.driver
        each = [statistics.median(sample(driver, [call], samples)) for call in recorder.calls]
    return Timings(driver.name, statistics.median(times), tuple(each), recorder.manifest)


def whole_times(program: Program, inputs: Tensors, device: str | None, samples: int) -> list[float]:
    with rehearsal(program, inputs, device) as (session, run):
        return _whole(session, run, program.planner, samples)[0]


def _whole(
    session: Session, run: Callable[[GpuMachine], None], planner: Planner, samples: int
) -> tuple[list[float], "_Recorder"]:
    if planner.has_stages:
        # These runs also grow every buffer, so that none moves while calls are recorded.
        machine = GpuMachine(session, DEFAULT_STREAM, {})
        times = _whole_runs(session.driver, partial(run, machine), samples)
    run(recorder := _Recorder(session, planner))
    if not planner.has_stages:
        times = _replay(session.driver, recorder.joined, samples)
    return times, recorder


@contextmanager
def rehearsal(
    program: Program, inputs: Tensors, device: str | None
) -> Iterator[tuple[Session, Callable[[GpuMachine], None]]]:
    """Hold the Program's session, for runs that change no state and whose results are not seen."""
    if device == "sim":
        raise Error('timing needs a GPU; the "sim" device does not model time')
    inputs = program.planner.broadcast(inputs, partial(program._download, device, None)) or inputs
    call = RunArguments(program.planner.inputs, program.outputs, inputs, None)
    session = program._session(device, call.gpu, DEFAULT_STREAM)
    launcher, planner = session.launcher, program.planner
    binding, owners = session.binder.bind(call, DEFAULT_STREAM)
    state = program.state.copy(planner) if planner.state.forms else None
    with (
        turn_of(state, planner, session, binding.shapes) as (values, places),
        session.exclusive(),
        session.turn(DEFAULT_STREAM, binding, owners),
    ):
        launcher.report_faults()
        addresses = {**binding.addresses, **places, **session.upload(call, DEFAULT_STREAM)}
        if state is not None:
            state.freeze()

        def run(machine: GpuMachine) -> None:
            interpret(planner, machine, dict(addresses), values, {})

        yield session, run
        if launcher.faults is not None:
            launcher.faults.clear()


class _Recorder(GpuMachine):
    """Keeps the calls of a run. It launches them only if the host needs their results."""

    def __init__(self, session: Session, planner: Planner) -> None:
        super().__init__(session, DEFAULT_STREAM, {})
        self.calls: list[KernelCall] = []
        self.joined: list[KernelCall] = []
        """The same work as a run launches it."""
        self._manifests: list[Manifest] = []
        self._planner, self._launched = planner, 0

    def launch(
        self, plan: LaunchList, places: Mapping[str, int], values: Mapping[str, int]
    ) -> None:
        plan = self.session.launchable(self._planner.exactly(plan, values))
        launcher, placement = self.session.launcher, self.session.place(plan, self.stream)
        self.calls += launcher.calls(places, placement)
        self.joined += launcher.joined_calls(places, self.stream, placement)
        self._manifests.append(plan.manifest)

    def copy(self, target: int, offset: int, source: int, size: int) -> None:
        self._catch_up()
        super().copy(target, offset, source, size)

    def read(self, places: Sequence[int]) -> list[int]:
        self._catch_up()
        return super().read(places)

    def _catch_up(self) -> None:
        for call in self.calls[self._launched :]:
            self.session.driver.launch(call, self.stream)
        self._launched = len(self.calls)

    @property
    def manifest(self) -> Manifest:
        parts = self._manifests
        return replace(
            parts[0],
            buffers={name: buffer for x in parts for name, buffer in x.buffers.items()},
            workspace_bytes=max(x.workspace_bytes for x in parts),
            launches=tuple(launch for x in parts for launch in x.launches),
        )


def _whole_runs(driver: Driver, run: Callable[[], None], samples: int) -> list[float]:
    """The times include the host's part of each read-back."""
    for _ in range(_WARM_UP_RUNS):
        run()
    marks = [Event(driver, DEFAULT_STREAM, timed=True)]
    for _ in range(samples):
        run()
        marks.append(Event(driver, DEFAULT_STREAM, timed=True))
    driver.host_wait(marks[-1].handle)
    return [driver.elapsed_seconds(a.handle, b.handle) for a, b in pairwise(marks)]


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
