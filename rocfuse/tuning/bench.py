"""Running one candidate: on a GPU, to check and time it, or on the simulator, to check it."""

import hashlib
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rocfuse.checking.simulator.faults import SimulationFault
from rocfuse.runtime import timing
from rocfuse.runtime.format.manifest import Manifest
from rocfuse.runtime.format.packing import raw_bytes
from rocfuse.runtime.gpu.driver import DEFAULT_STREAM, Driver
from rocfuse.runtime.gpu.launcher import Launcher, Placement
from rocfuse.runtime.gpu.resources import Memory
from rocfuse.storage.records import Status
from rocfuse.tuning.candidates import plan_at
from rocfuse.tuning.exam import TestCase
from rocfuse.types.datatypes import Array, DType, TensorType

_POISONS = (0xFF, 0x5A)
"""The first poison makes NaNs. A byte that is the same after both runs was written."""
_MARGIN = 1024
_SAMPLES = 11


@dataclass(frozen=True)
class Outcome:
    status: Status
    seconds: float = 0.0
    spread: float = 0.0
    detail: str = ""


class _Fenced:
    """GPU memory between two poisoned margins, which must stay so."""

    def __init__(self, driver: Driver, size: int, purpose: str) -> None:
        self._memory = Memory(driver, size + 2 * _MARGIN, purpose)
        self.address = self._memory.address + _MARGIN

    def fill(self, poison: int, contents: Array | None = None) -> None:
        self._poison, whole = poison, np.full(self._memory.size, poison, np.uint8)
        if contents is not None:
            whole[_MARGIN:-_MARGIN] = raw_bytes(contents)
        self._memory.upload(whole, DEFAULT_STREAM)

    def read(self) -> Array:
        """Raises _Wrong if a margin has changed."""
        whole = self._memory.download(TensorType((self._memory.size,), DType.UI8), DEFAULT_STREAM)
        if (whole[:_MARGIN] != self._poison).any() or (whole[-_MARGIN:] != self._poison).any():
            raise _Wrong("it writes outside its results or its scratch")
        return whole[_MARGIN:-_MARGIN]


class _Wrong(Exception):
    pass


class _Desk:
    """One test case's tensors on the GPU."""

    def __init__(self, driver: Driver, case: TestCase) -> None:
        self.case = case
        self.types = [TensorType.of(wanted.value) for wanted in case.expected]
        self.inputs = [_Fenced(driver, x.nbytes, "an input") for x in case.inputs]
        self.outputs = [_Fenced(driver, x.bytes, "a result") for x in self.types]
        self.right: set[bytes] = set()
        """Digests of results that have passed. Most configs give the same bits as another."""
        self.upload_inputs()

    def upload_inputs(self) -> None:
        """Surround the inputs with poison, since zeros would hide a missing mask."""
        for memory, array in zip(self.inputs, self.case.inputs):
            memory.fill(_POISONS[0], array)


class _Sitting:
    """One candidate on one test case's tensors, with a workspace of its own."""

    def __init__(self, driver: Driver, desk: _Desk, manifest: Manifest, launcher: Launcher) -> None:
        self._driver, self._desk, self._launcher = driver, desk, launcher
        plan = plan_at(manifest, desk.case.values)
        places = (memory.address for memory in (*desk.inputs, *desk.outputs))
        self._addresses = dict(zip((*plan.inputs, *plan.outputs), places, strict=True))
        self._workspace = _Fenced(driver, plan.manifest.workspace_bytes, "the workspace")
        self._flags = _Fenced(driver, plan.flag_bytes, "the flags")
        self._flags.fill(_POISONS[0], np.zeros(plan.flag_bytes, np.uint8))
        self._placement = Placement(plan, self._workspace.address, self._flags.address)
        self._poison(_POISONS[0])

    def launch(self) -> None:
        self._launcher.launch_each(self._addresses, DEFAULT_STREAM, self._placement)
        self._driver.synchronize()

    def judge(self, is_timed: bool) -> Outcome:
        """Raise _Wrong if the results are wrong."""
        desk, first = self._desk, self._results()
        if (digest := _digest(first)) not in desk.right and (fault := desk.case.fault_in(first)):
            raise _Wrong(fault)
        desk.right.add(digest)
        outcome = self._time() if is_timed else Outcome("passed")
        self._poison(_POISONS[1])
        self.launch()
        if _digest(self._results()) != digest:
            raise _Wrong("a later run, over other poison, gave other bits")
        return outcome

    def _time(self) -> Outcome:
        calls = self._launcher.calls(self._addresses, self._placement)
        low, median, high = statistics.quantiles(timing.sample(self._driver, calls, _SAMPLES))
        return Outcome("passed", median, high - low)

    def _poison(self, byte: int) -> None:
        for memory in (*self._desk.outputs, self._workspace):
            memory.fill(byte)

    def _results(self) -> list[Array]:
        self._workspace.read()
        if self._flags.read().any():
            raise _Wrong("it leaves a flag set, which would mislead the next launch")
        pairs = zip(self._desk.outputs, self._desk.types)
        return [memory.read().view(x.dtype.numpy).reshape(x.shape) for memory, x in pairs]


class GpuBench:
    """With the driver current, `load` a candidate. Then `stage`, `launch` and `judge` each case.

    They are separate requests so that the caller can give the launch a short time limit.
    """

    def __init__(self, driver: Driver, cases: Sequence[TestCase]) -> None:
        """The last case is the one to time."""
        self._driver, self._desks = driver, [_Desk(driver, case) for case in cases]

    def load(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._launcher = Launcher(self._driver, manifest, (), has_scratch=False)

    def stage(self, number: int) -> None:
        self._is_last = number == len(self._desks) - 1
        self._sitting = _Sitting(self._driver, self._desks[number], self._manifest, self._launcher)

    def launch(self) -> None:
        self._sitting.launch()

    def judge(self) -> Outcome:
        try:
            outcome = self._sitting.judge(is_timed=self._is_last)
        except _Wrong as fault:
            outcome = Outcome("wrong", detail=str(fault))
            for desk in self._desks:
                desk.upload_inputs()  # a wrong kernel may have written anywhere
        del self._sitting  # frees its scratch before the next one's is allocated
        if outcome.status != "passed" or self._is_last:
            self._launcher.close()
        return outcome


def _digest(arrays: Sequence[Array]) -> bytes:
    return b"".join(hashlib.sha256(raw_bytes(array).data).digest() for array in arrays)


class SimulatedBench:
    """It needs no poison, since the simulator knows which bytes were written."""

    def __init__(self, cases: Sequence[TestCase]) -> None:
        self._cases = cases

    def load(self, manifest: Manifest) -> None:
        from rocfuse.checking.simulator.program import SimulatedProgram  # it imports MLIR

        self._manifest, self._program = manifest, SimulatedProgram(manifest)

    def stage(self, number: int) -> None:
        self._case = self._cases[number]

    def launch(self) -> None:
        plan = plan_at(self._manifest, self._case.values)
        try:
            results = self._program.run(
                dict(zip(plan.inputs, self._case.inputs)), plan=plan.manifest
            )
            self._fault = self._case.fault_in(list(results.values()))
        except SimulationFault as fault:
            self._fault = fault.message

    def judge(self) -> Outcome:
        return Outcome("passed") if self._fault is None else Outcome("wrong", detail=self._fault)
