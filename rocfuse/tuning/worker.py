"""The process that holds the GPU for `examiner`. A request is a method's name and its arguments."""

import sys
from contextlib import nullcontext
from typing import Any

from rocfuse.runtime.gpu import devices
from rocfuse.runtime.gpu.driver import Driver
from rocfuse.support import processes
from rocfuse.support.errors import Error
from rocfuse.tuning.bench import GpuBench, SimulatedBench


class _Worker:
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
