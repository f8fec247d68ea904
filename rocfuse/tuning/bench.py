"""Running one candidate: on a GPU, to check and time it, or on the simulator, to check it."""

import hashlib
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rocfuse.checking.simulator.faults import SimulationFault
from rocfuse.datatypes import Array, DType, TensorType
from rocfuse.runtime import timing
from rocfuse.runtime.gpu.driver import DEFAULT_STREAM, Driver
from rocfuse.runtime.gpu.launcher import Launcher
from rocfuse.runtime.gpu.resources import Memory
from rocfuse.runtime.manifest import Manifest
from rocfuse.runtime.packing import raw_bytes
from rocfuse.storage.records import Status
from rocfuse.tuning.exam import Exam

_POISONS = (0xFF, 0x5A)
"""The first makes NaNs. A byte that comes out the same over both has been written."""
_MARGIN = 1024
"""Poisoned bytes on each side of a result, which must stay so."""
_SAMPLES = 11


@dataclass(frozen=True)
class Outcome:
    status: Status
    seconds: float = 0.0
    spread: float = 0.0
    detail: str = ""


class GpuBench:
    """Call `load`, `launch` and `judge` for each candidate, with the driver current."""

    def __init__(self, driver: Driver, exam: Exam) -> None:
        self._driver, self._exam = driver, exam
        self._types = [TensorType.of(wanted.value) for wanted in exam.expected]
        self._inputs = [Memory(driver, x.nbytes, "an input") for x in exam.inputs]
        self._outputs = [Memory(driver, x.bytes + 2 * _MARGIN, "a result") for x in self._types]
        self._right: set[bytes] = set()
        """Digests of results that have passed. Most configs give the same bits as another."""
        self._upload_inputs()

    def load(self, manifest: Manifest) -> None:
        # Fresh memory may hold the last candidate's partial sums, which would hide missing ones.
        scratch = manifest.types("workspace").items()
        poisoned = [(name, np.full(x.bytes, _POISONS[0], np.uint8)) for name, x in scratch]
        self._launcher = Launcher(self._driver, manifest, poisoned)
        names = (*manifest.types("input"), *manifest.types("output"))
        places = (*(x.address for x in self._inputs), *(x.address + _MARGIN for x in self._outputs))
        self._addresses = dict(zip(names, places, strict=True))
        self._poison(_POISONS[0])

    def launch(self) -> None:
        self._launcher.launch_each(self._addresses, DEFAULT_STREAM)
        self._driver.synchronize()

    def judge(self) -> Outcome:
        outcome = self._judge()
        self._launcher.close()
        if outcome.status != "passed":
            self._upload_inputs()  # a wrong kernel may have written anywhere
        return outcome

    def _judge(self) -> Outcome:
        if (first := self._results(_POISONS[0])) is None:
            return Outcome("wrong", detail="it writes outside its results")
        if (digest := _digest(first)) not in self._right and (fault := self._exam.fault_in(first)):
            return Outcome("wrong", detail=fault)
        self._right.add(digest)
        calls = self._launcher.calls(self._addresses)
        low, median, high = statistics.quantiles(timing.sample(self._driver, calls, _SAMPLES))
        self._poison(_POISONS[1])
        self.launch()
        if (again := self._results(_POISONS[1])) is None or _digest(again) != digest:
            return Outcome("wrong", detail="a later run, over other poison, gave other bits")
        return Outcome("passed", median, high - low)

    def _upload_inputs(self) -> None:
        for memory, array in zip(self._inputs, self._exam.inputs):
            memory.upload(array, DEFAULT_STREAM)

    def _poison(self, byte: int) -> None:
        for memory, tensor in zip(self._outputs, self._types):
            memory.upload(np.full(tensor.bytes + 2 * _MARGIN, byte, np.uint8), DEFAULT_STREAM)

    def _results(self, poison: int) -> list[Array] | None:
        """None if a margin has changed."""
        results = []
        for memory, tensor in zip(self._outputs, self._types):
            whole = TensorType((tensor.bytes + 2 * _MARGIN,), DType.UI8)
            data = memory.download(whole, DEFAULT_STREAM)
            if (data[:_MARGIN] != poison).any() or (data[-_MARGIN:] != poison).any():
                return None
            results.append(data[_MARGIN:-_MARGIN].view(tensor.dtype.numpy).reshape(tensor.shape))
        return results


def _digest(arrays: Sequence[Array]) -> bytes:
    return b"".join(hashlib.sha256(raw_bytes(array).data).digest() for array in arrays)


class SimulatedBench:
    """It needs no poison, since the simulator knows which bytes were written."""

    def __init__(self, exam: Exam) -> None:
        self._exam = exam

    def load(self, manifest: Manifest) -> None:
        self._manifest = manifest

    def launch(self) -> None:
        from rocfuse.checking.simulator.program import simulate  # it imports MLIR

        inputs = dict(zip(self._manifest.types("input"), self._exam.inputs))
        try:
            self._fault = self._exam.fault_in(list(simulate(self._manifest, inputs).values()))
        except SimulationFault as fault:
            self._fault = fault.message

    def judge(self) -> Outcome:
        return Outcome("passed") if self._fault is None else Outcome("wrong", detail=self._fault)
