"""Small tensors in host memory that kernels use directly, so that no copy waits for a stream."""

import ctypes
from typing import Any

import numpy as np

from rocfuse.runtime import dlpack
from rocfuse.runtime.gpu.driver import Driver
from rocfuse.runtime.gpu.resources import Resource
from rocfuse.types.datatypes import Array, TensorType


class MappedArray:
    """To a run it is a device tensor. Use `host` only while no queued run can conflict."""

    def __init__(self, driver: Driver, contents: Array) -> None:
        self._type, self._device = TensorType.of(contents), driver.device
        with driver.current():
            host, self._address = driver.allocate_mapped(contents.nbytes)
        data: Any = (ctypes.c_char * contents.nbytes).from_address(host)
        data.owner = Resource(driver, host, driver.free_mapped)
        self.host = np.frombuffer(data, contents.dtype).reshape(contents.shape)
        self.host[...] = contents

    def __dlpack_device__(self) -> dlpack.Device:
        return self._device

    def __dlpack__(self, *, max_version: tuple[int, int] | None = None, **_: object) -> object:
        versioned = max_version is not None and max_version[0] >= 1
        return dlpack.export(self, self._address, self._type, self._device, versioned)
