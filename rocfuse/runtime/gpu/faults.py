"""The words in which a GPU's kernels record bad data.

They are in host memory that the GPU can write, so that reading them takes no copy and no wait.
"""

import ctypes
import logging
import threading
import weakref
from copy import copy
from dataclasses import dataclass

import numpy as np

from rocfuse.runtime.faults import DataError, first_fault
from rocfuse.runtime.format.manifest import ALIGNMENT, Manifest
from rocfuse.runtime.gpu.driver import Driver
from rocfuse.runtime.gpu.resources import Mark, Resource
from rocfuse.types.datatypes import Array

log = logging.getLogger("rocfuse")


class Faults:
    """The caller must make the driver current. Results keep this alive after their Program."""

    def __init__(self, driver: Driver, manifest: Manifest) -> None:
        self._driver, self._manifest = driver, manifest
        types, offsets, size = manifest.types("faults"), {}, 0
        for name, type in types.items():
            offsets[name] = size
            size += type.bytes + -type.bytes % ALIGNMENT
        host, device = driver.allocate_mapped(size)
        self._memory = Resource(driver, host, driver.free_mapped)
        self._bytes = (ctypes.c_char * size).from_address(host)
        self._zeros = bytes(size)
        self._words = {
            name: np.frombuffer(memoryview(self._bytes), np.int64, type.size, offsets[name])
            for name, type in types.items()
        }
        self.addresses = {name: device + offset for name, offset in offsets.items()}
        self._lock = threading.Lock()
        self._undecided: list[weakref.ref[Verdict]] = []
        """The verdicts that are still open, in the order of their runs."""
        self._is_released = False
        self.last: DataError | None = None
        """The last fault that was reported."""
        self.clear()
        self._last_look = weakref.finalize(self, _warn, manifest, self._words, self._memory)

    def clear(self) -> None:
        self._bytes.raw = self._zeros

    def watch(self) -> "Verdict":
        """Return the verdict for a run that is about to be launched."""
        verdict = Verdict(self)
        with self._lock:
            self._undecided.append(weakref.ref(verdict))
        return verdict

    def report(self) -> None:
        """Raises the first fault that has been recorded so far, and forgets them all."""
        with self._lock:
            if self._is_released:
                return
            # This comes first, since a run may end just after the look below.
            over = self._runs_over() if self._undecided else 0
            if self._bytes.raw == self._zeros:
                del self._undecided[:over]
                return
            self._driver.synchronize()  # or a run that is under way would record it once more
            fault = first_fault(self._manifest, self._words)
            self.last = copy(fault)
            self.clear()
            for reference in self._undecided:
                if (verdict := reference()) is not None:
                    verdict.fault = copy(fault)
            self._undecided.clear()
        if fault is not None:
            raise fault

    def _runs_over(self) -> int:
        """How many of the first undecided runs have ended, or have no result left."""
        for count, reference in enumerate(self._undecided):
            if (verdict := reference()) is not None and not (
                verdict.done and self._driver.has_happened(verdict.done.handle)
            ):
                return count
        return len(self._undecided)

    def release(self) -> None:
        with self._lock:
            self._is_released = True
            self._last_look.detach()
            self._memory.release()


@dataclass(eq=False)
class Verdict:
    """Whether a run's results may be read, whichever call or thread has found the fault.

    Runs share the words, so a fault counts against each that was not yet seen to end well.
    """

    faults: Faults
    done: Mark | None = None
    fault: DataError | None = None

    def enforce(self) -> None:
        """Raise the run's fault, if it had one. Call this after the run has ended."""
        self.faults.report()
        if self.fault is not None:
            raise copy(self.fault)  # whose traceback must not keep the results alive


def _warn(manifest: Manifest, words: dict[str, Array], _kept_alive: Resource) -> None:
    """Log a fault that no call is left to raise."""
    if (fault := first_fault(manifest, words)) is not None:
        log.error("a run gave wrong results, and no call waited for it: %s", fault)
