"""When each phase of a persistent launch ran, by the clock inside the kernel."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from rocfuse.runtime.arguments import Tensors
from rocfuse.runtime.format.tasks import Moment
from rocfuse.runtime.gpu.driver import DEFAULT_STREAM, kernel_calls
from rocfuse.runtime.gpu.resources import Event, Memory
from rocfuse.runtime.gpu.session import GpuMachine, Session
from rocfuse.runtime.gpu.tables import LoadedTable
from rocfuse.runtime.persistent.table import Table
from rocfuse.runtime.program import Program
from rocfuse.runtime.shapes.resolving import LaunchList
from rocfuse.runtime.timing import rehearsal
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Array, DType, TensorType

_WARM_UP_SECONDS = 0.02
"""The clock's rate is found from two runs that are this far apart."""


@dataclass(frozen=True)
class PhaseTimes:
    """Seconds since its launch claimed its first tile."""

    kernel: str
    tiles: int
    claimed: float
    """When the last of its tiles had a workgroup."""
    started: float
    """When the first of its tiles had what it waited for."""
    ended: float


Timeline = tuple[PhaseTimes, ...]


def timelines(program: Program, inputs: Tensors, device: str | None = None) -> list[Timeline]:
    """Run the Program on its GPU, and give a timeline for each of its persistent launches."""
    if program.manifest.persistent is None:
        raise Error('a timeline needs a persistent kernel: compile with fusion="persistent"')
    with rehearsal(program, inputs, device) as (session, run):
        run(first := _Logger(session))
        deadline = time.monotonic() + _WARM_UP_SECONDS
        while time.monotonic() < deadline:
            run(GpuMachine(session, DEFAULT_STREAM, {}))
        run(second := _Logger(session))
        if not second.logs:
            return []
        (before, _, early), (after, _, late) = first.logs[0], second.logs[0]
        ticks = late[:, Moment.CLAIMED].min() - early[:, Moment.CLAIMED].min()
        tick = session.driver.elapsed_seconds(before.handle, after.handle) / max(int(ticks), 1)
    return [tuple(phase_times(table, log, tick)) for _, table, log in second.logs]


def phase_times(table: Table, log: Array, tick: float) -> Iterator[PhaseTimes]:
    """`tick` is the clock's period in seconds. A tile that had no work was never woken."""
    has_work = log[:, Moment.WOKEN] != 0
    seconds = (log - log[:, Moment.CLAIMED].min()) * tick
    for number, launch in enumerate(table.launches):
        tiles = table.phases == number
        own = seconds[tiles & has_work] if (tiles & has_work).any() else seconds[tiles]
        claimed, _, ended = own.max(axis=0).tolist()
        woken = own[:, Moment.WOKEN] if (tiles & has_work).any() else own[:, Moment.DONE]
        yield PhaseTimes(launch.kernel, launch.grid[0], claimed, float(woken.min()), ended)


class _Logger(GpuMachine):
    """Launches one call at a time, and keeps the log of each persistent one."""

    def __init__(self, session: Session) -> None:
        super().__init__(session, DEFAULT_STREAM, {})
        self.logs: list[tuple[Event, Table, Array]] = []

    def launch(self, plan: LaunchList, places: Mapping[str, int], _: Mapping[str, int]) -> None:
        session, driver, stream = self.session, self.session.driver, self.stream
        placement = session.place(session.launchable(plan), stream)
        for call in session.launcher.joined_calls(places, stream, placement):
            if not isinstance(step := call.owner, LoadedTable):
                driver.launch(call, stream)
                continue
            tensor = TensorType((len(step.table.fields), len(Moment)), DType.I64)
            log = Memory(driver, tensor.bytes, "the timeline")
            log.upload(np.zeros(tensor.shape, np.int64), stream)
            launch = step.launch(places, log.address)
            [timed] = kernel_calls({launch.kernel: call.function}, [launch], {})
            timed.owner = step
            start = Event(driver, stream, timed=True)
            driver.launch(timed, stream)
            self.logs.append((start, step.table, log.download(tensor, stream)))
