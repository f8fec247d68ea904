"""The words in which a GPU's kernels record bad data.

They are in host memory that the GPU can write, so that reading them takes no copy and no wait.
"""

import ctypes
import logging
import threading
import weakref

import numpy as np

from rocfuse.datatypes import Array
from rocfuse.runtime.faults import first_fault
from rocfuse.runtime.gpu.driver import Driver
from rocfuse.runtime.gpu.resources import Resource
from rocfuse.runtime.manifest import ALIGNMENT, Manifest

log = logging.getLogger("rocfuse")


class Faults:
    """Its caller makes the driver current. A result that outlives its Program still has this."""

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
        self.clear()
        self._last_look = weakref.finalize(self, _warn, manifest, self._words, self._memory)

    def clear(self) -> None:
        self._bytes.raw = self._zeros

    def report(self) -> None:
        """Raises the first fault that has been recorded so far, and forgets them all."""
        with self._lock:
            if not self._last_look.alive or self._bytes.raw == self._zeros:
                return
            self._driver.synchronize()  # or a run that is under way would record it once more
            fault = first_fault(self._manifest, self._words)
            self.clear()
        if fault is not None:
            raise fault

    def release(self) -> None:
        with self._lock:
            self._last_look.detach()
            self._memory.release()


def _warn(manifest: Manifest, words: dict[str, Array], _kept_alive: Resource) -> None:
    """No call is left that could raise it."""
    if (fault := first_fault(manifest, words)) is not None:
        log.error("a run gave wrong results, and no call waited for it: %s", fault)
