"""Choosing the driver for a Program, and checking that its GPU can run the code."""

import importlib
import re

from rocfuse.runtime.gpu.cuda import CudaDriver
from rocfuse.runtime.gpu.driver import Driver
from rocfuse.runtime.gpu.hip import HipDriver
from rocfuse.support.errors import Error

DEFAULT_ARCH = "gfx942"
_DRIVERS = {
    "hip": ("rocm.bindings.hip", HipDriver),
    "cuda": ("cuda.bindings.driver", CudaDriver),
}
_SIMULATOR_HINT = 'the device "sim" runs the kernels on the CPU instead'


def driver_name(arch: str, device: str | None) -> str:
    """The driver that runs `arch`, which the device that the caller asked for must match."""
    name = "cuda" if arch.startswith("sm_") else "hip"
    if device in (None, name):
        return name
    if isinstance(device, str) and device in _DRIVERS:
        raise Error(f'a program for {arch} runs on the device "{name}" or "sim", not "{device}"')
    raise Error(f'unknown device {device!r}; the devices are "hip", "cuda" and "sim"')


def open_driver(name: str, gpu: int | None = None) -> Driver:
    """Opens a GPU by its number; by default, the calling thread's current one."""
    bindings, driver = _DRIVERS[name]
    try:
        api = importlib.import_module(bindings)
    except ImportError as problem:
        raise Error(
            f"the {name.upper()} bindings are not installed ({problem}): "
            f"pip install 'rocfuse[{name}]'; {_SIMULATOR_HINT}"
        ) from None
    try:
        return driver(api, gpu)
    except Error as problem:
        raise Error(f"{problem.message}; {_SIMULATOR_HINT}") from None


def present_gpu(device: str | None) -> Driver:
    """If no `device` is named, an AMD GPU comes first."""
    if device is not None:
        return open_driver(device if device in _DRIVERS else driver_name("", device))
    reasons = []
    for name in _DRIVERS:
        try:
            return open_driver(name)
        except Error as problem:
            reasons.append(problem.message.removesuffix(f"; {_SIMULATOR_HINT}"))
    tried = f"Tried AMD: {'. NVIDIA: '.join(reasons)}"
    raise Error(f'found no GPU; --device sim, or device="sim", needs none. {tried}')


def arch_of(driver: Driver) -> str:
    """The target to compile for. PTX runs on every later GPU too."""
    if (nvidia := re.fullmatch(r"sm_(\d+)", driver.arch)) and int(nvidia[1]) >= 80:
        return "sm_90" if int(nvidia[1]) >= 90 else "sm_80"
    return driver.arch


def arch_for(device: str | None) -> str:
    """Choose the target when none is given."""
    return DEFAULT_ARCH if device == "sim" else arch_of(present_gpu(device))


def check_architecture(driver: Driver, arch: str) -> None:
    """A code object needs exactly its architecture; PTX also runs on any later one."""
    wanted, present = (re.fullmatch(r"sm_(\d{1,4})", name) for name in (arch, driver.arch))
    if driver.arch == arch or (wanted and present and int(wanted[1]) <= int(present[1])):
        return
    raise Error(
        f"the program was compiled for {arch}, but GPU {driver.device[1]} ({driver.name}) is "
        f"{driver.arch}; compile the model for that architecture"
    )
