"""Trying candidates in another process, which is replaced only when one crashes or hangs it."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from rocfuse.runtime.gpu import devices
from rocfuse.runtime.gpu.driver import Driver, OutOfMemory
from rocfuse.runtime.program import Program
from rocfuse.runtime.shapes.planner import spelled
from rocfuse.support import processes
from rocfuse.support.errors import Error
from rocfuse.tuning.bench import GpuBench, Outcome, SimulatedBench
from rocfuse.tuning.candidates import Candidate
from rocfuse.tuning.exam import TestCase
from rocfuse.tuning.race import race

WORKER = (sys.executable, "-P", "-m", "rocfuse.tuning.examiner")
SIMULATOR = "simulator"

LAUNCH_PATIENCE = {"gpu": (2.0, 1e3), "sim": (120.0, 1e7)}
"""A launch has hung after so many seconds, and so many times its modelled time."""
_PATIENCE_SECONDS = 300.0
"""The time limit for all else: starting the driver, moving tensors, comparing and timing."""


class Examiner:
    def __init__(self, device: str, arch: str) -> None:
        """Raises Error if `device`, which may be "sim", is not there or cannot run `arch`."""
        self._device, self._arch = device, arch
        self._process: processes.Child | None = None
        self._cases: Sequence[TestCase] | None = None
        self.name: str = SIMULATOR
        self.compute_units: int | None = None
        if device != "sim":
            try:
                self._start()
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        if self._process is not None:
            self._process.stop()
        self._process = self._cases = None

    def attempt(self, cases: Sequence[TestCase], candidate: Candidate) -> Outcome:
        """Return the outcome of the first case that fails, or of the last, which is timed.

        Raises Error for a failure that is not the candidate's, such as a lack of memory.
        """
        if self._process is None:
            self._start()
        if cases is not self._cases:
            self._cases = None
            self._ask("set", cases)
            self._cases = cases
        least, factor = LAUNCH_PATIENCE["sim" if self._device == "sim" else "gpu"]
        patience = least + factor * candidate.modelled_seconds
        where = ""
        try:
            self._ask("load", *candidate.manifests)
            for number, case in enumerate(cases):
                where = f"at {spelled(case.values)}: " if case.values else ""
                self._ask("stage", number)
                self._ask("launch", patience=patience)
                outcome: Outcome = self._ask("judge", patience=_PATIENCE_SECONDS + patience)
                if outcome.status != "passed":
                    return replace(outcome, detail=where + outcome.detail)
            return outcome
        except OutOfMemory:
            raise
        except Error as problem:
            has_hung = isinstance(problem, processes.Lost) and problem.has_hung
            outcome = Outcome("hung" if has_hung else "crashed", detail=where + problem.message)
        self.close()
        return outcome

    def race(self, default: Program, rival: Program) -> list[Outcome]:
        """Raises Error if they cannot be run, since either of the two could be at fault."""
        self.close()  # which frees the last kernel's tensors
        self._start()
        outcomes: list[Outcome] = self._ask(
            "race", [default.contents(), rival.contents()], self._device
        )
        return outcomes

    def _start(self) -> None:
        self._process = processes.Child(WORKER)
        if self._device != "sim":
            self.name, self.compute_units = self._ask("open", self._device, self._arch)

    def _ask(self, *request: object, patience: float = _PATIENCE_SECONDS) -> Any:
        assert self._process is not None
        try:
            answer = self._process.ask(request, patience)
        except processes.Lost as lost:
            message = ": ".join([lost.message, *lost.last_words[-1:]])
            raise processes.Lost(message, lost.has_hung, ()) from None
        if isinstance(answer, Error):
            raise answer
        return answer


class _Worker:
    """The child process, which holds the GPU. A request is a method's name and its arguments."""

    def __init__(self) -> None:
        self._driver: Driver | None = None
        self._bench: GpuBench | SimulatedBench | None = None

    def answer(self, request: tuple[Any, ...]) -> object:
        with self._driver.current() if self._driver else nullcontext():
            return self._obey(request)

    def _obey(self, request: tuple[Any, ...]) -> object:
        match request:
            case ("open", device, arch):
                driver = self._driver = _open(device)
                devices.check_architecture(driver, arch)
                return driver.name, driver.compute_units
            case ("set", cases):
                self._bench = None  # frees the last kernel's tensors first
                gpu = self._driver
                self._bench = GpuBench(gpu, cases) if gpu else SimulatedBench(cases)
                return None
            case ("race", entrants, device):
                return race(entrants, device)
        return getattr(self._bench, request[0])(*request[1:])


def _open(device: str) -> Driver:
    try:
        return devices.open_driver(device)
    except Error as problem:
        # Without its advice to use the simulator, which cannot measure.
        raise Error(problem.message.rpartition("; ")[0] or problem.message) from None


def serve(descriptor: str) -> None:
    processes.serve(descriptor, _Worker().answer)


if __name__ == "__main__":
    serve(*sys.argv[1:])
