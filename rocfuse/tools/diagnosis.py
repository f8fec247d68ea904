"""Looking for each thing that rocfuse uses on this machine. Nothing here needs them to be there."""

import importlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

import rocfuse
from rocfuse.lowering.codegen import toolchain
from rocfuse.runtime.gpu import hip_library
from rocfuse.runtime.gpu.devices import arch_for, open_driver
from rocfuse.storage.cache import Cache
from rocfuse.storage.database import Database
from rocfuse.support.errors import Error
from rocfuse.support.version import BINDINGS, VERSION
from rocfuse.tools.display import size

_TOOL_SECONDS = 30
_MOST_GPUS = 64
_TRIALS = {
    "trial": ("sim", ("linker", "device libraries")),
    "trial on AMD": ("hip", ("linker", "device libraries", "HIP runtime", "AMD GPU")),
    "trial on NVIDIA": ("cuda", ("ptxas", "NVIDIA GPU")),
}
_MODEL = """
!T = tensor<64xf64>
func.func @main_graph(%ctx: !hip.context, %x: !T) -> !T {
  %out = tensor.empty() : !T
  %y = hip.tanh(%ctx) ins(%x : !T) outs(%out : !T) : !T
  return %y : !T
}
"""
"""An f64 tanh comes from the device libraries, so this needs every part of the toolchain."""


@dataclass(frozen=True)
class Finding:
    part: str
    state: Literal["ok", "absent", "BROKEN"]
    detail: str


class _Absent(Error):
    """A part is missing. That is no fault, since few machines have everything."""


def findings() -> Iterator[Finding]:
    home = Path(rocfuse.__file__).parent
    yield Finding("rocfuse", "ok", f"{VERSION} in {home}, on Python {platform.python_version()}")
    probes: dict[str, Callable[[], str]] = {
        "MLIR bindings": lambda: _package("rocfuse.mlir", BINDINGS),
        "ONNX": lambda: _package("onnx", "onnx"),
        "linker": _linker,
        "device libraries": _device_libraries,
        "ptxas": _ptxas,
        "HIP runtime": _hip_runtime,
        "AMD GPU": lambda: _gpus("hip"),
        "NVIDIA GPU": lambda: _gpus("cuda"),
        "cache": _cache,
        "tuning database": _database,
    }
    working = set()
    for part, probe in probes.items():
        yield (finding := _finding(part, probe))
        if finding.state == "ok":
            working.add(part)
    for part, (device, needs) in _TRIALS.items():
        if {"MLIR bindings", *needs} <= working:
            yield _finding(part, partial(_trial, device))


def _finding(part: str, probe: Callable[[], str]) -> Finding:
    try:
        return Finding(part, "ok", probe())
    except _Absent as problem:
        return Finding(part, "absent", problem.message)
    except Error as problem:
        where = f"{problem.where}: " if problem.where else ""
        return Finding(part, "BROKEN", where + problem.message)
    except Exception as problem:  # a damaged install can raise anything
        return Finding(part, "BROKEN", f"{type(problem).__name__}: {problem}")


def _package(module: str, requirement: str) -> str:
    name, _, wanted = requirement.partition("==")
    if importlib.util.find_spec(name) is None:
        raise _Absent(f"not installed: pip install {requirement}")
    importlib.import_module(module)
    version = importlib.metadata.version(name)
    if wanted and version != wanted:
        raise Error(f"{name} {version} is installed: pip install {requirement}")
    return f"{name} {version}"


def _rocm_tools() -> toolchain.RocmTools:
    try:
        return toolchain.rocm_tools()
    except Error as problem:
        raise _Absent(problem.message + _why_not_rocm()) from None


def _why_not_rocm() -> str:
    rocm, tools = toolchain.users_rocm()
    if not (missing := tools.missing()) or not (os.environ.get("ROCM_PATH") or rocm.exists()):
        return ""
    lacking = os.path.relpath(missing[0], rocm)
    return f"; the ROCm in {rocm} is passed over, since it has no {lacking}"


def _linker() -> str:
    linker = _rocm_tools().linker
    version = _version_of(*linker).splitlines()[0].partition(" (")[0]
    return f"{linker[0]} ({version})"


def _device_libraries() -> str:
    folder = _rocm_tools().bitcode
    for name in ("ocml.bc", "ockl.bc"):
        if not (folder / name).is_file():
            raise Error(f"{folder} has no {name}")
    return str(folder)


def _ptxas() -> str:
    try:
        ptxas = toolchain.cuda_toolkit() / "bin" / "ptxas"
    except Error as problem:
        raise _Absent(problem.message) from None
    release = re.search(r"release [\d.]+", _version_of(str(ptxas)))
    return f"{ptxas} ({release[0] if release else 'unknown release'})"


def _version_of(*command: str) -> str:
    try:
        done = subprocess.run(
            [*command, "--version"], capture_output=True, text=True, timeout=_TOOL_SECONDS
        )
    except OSError as problem:
        raise Error(f"{command[0]} cannot be run: {problem.strerror}") from None
    if done.returncode or not done.stdout.strip():
        raise Error(f"{command[0]} --version gives status {done.returncode}: {done.stderr.strip()}")
    return done.stdout.strip()


def _hip_runtime() -> str:
    try:
        api = importlib.import_module("rocm.bindings.hip")
        hip_library.attach(api)
    except ImportError:
        raise _Absent("its bindings are not installed: pip install 'rocfuse[hip]'") from None
    except Error as problem:
        raise _Absent(problem.message) from None
    _, number = api.hipRuntimeGetVersion()
    version = number // 10**7, number // 10**5 % 100
    found = f"HIP {version[0]}.{version[1]} in {' and '.join(hip_library.loaded_copies())}"
    if version < (least := hip_library.LEAST_VERSION):
        raise Error(f"{found} is too old: install ROCm {least[0]}.{least[1]} or later")
    return found


def _gpus(device: str) -> str:
    try:
        drivers = [open_driver(device)]
    except Error as problem:
        raise _Absent(problem.message.rpartition("; ")[0]) from None
    # Opening an NVIDIA GPU takes memory on it, and an AMD machine often has two kinds.
    with suppress(Error):
        for number in range(1, _MOST_GPUS if device == "hip" else 1):
            drivers.append(open_driver(device, number))
    return "; ".join(f"{gpu.device[1]}: {gpu.name} ({gpu.arch})" for gpu in drivers)


def _cache() -> str:
    cache = Cache()
    nearest = next(path for path in (cache.folder, *cache.folder.parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as problem:
        advice = "set ROCFUSE_CACHE_DIR to another folder"
        raise Error(f"cannot write in {nearest}: {problem.strerror}; {advice}") from None
    entries, used, limit = cache.usage()
    return f"{cache.folder} (entries: {entries}, {size(used)} of {size(limit)})"


def _database() -> str:
    with Database() as database:
        if not database.path.exists():
            raise _Absent(f"`rocfuse tune` makes {database.path}")
        return f"{database.path} (entries: {len(database.entries())})"


def _trial(device: str) -> str:
    arch = arch_for(device)
    x = np.linspace(-3, 3, 64)
    with rocfuse.compile(_MODEL, arch, cache=False) as program:
        [y] = program.run([x], device)
    place = "the simulator" if device == "sim" else "the GPU"
    if not np.allclose(y, np.tanh(x), rtol=1e-12, atol=0):
        raise Error(f"a kernel for {arch} gave wrong values on {place}")
    return f"compiled a kernel for {arch} and ran it on {place}"
