"""Finding the linker, the device libraries and ptxas, and telling their versions apart."""

import hashlib
import importlib.metadata
import importlib.util
import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rocfuse.support.errors import Error
from rocfuse.support.imports import BINDINGS_PACKAGE
from rocfuse.targets.architectures import Architecture

_PACKAGES = (BINDINGS_PACKAGE, "numpy", "onnx")
"""NumPy folds constants, and ONNX defines ops."""
_SAMPLE_BYTES = 1 << 19
"""A longer file is a program or a library, which is known by its size and its two ends."""


@dataclass(frozen=True)
class RocmTools:
    linker: tuple[str, ...]
    """The command that stands for `ld.lld`."""
    bitcode: Path

    def missing(self) -> list[str]:
        """The files that are not there, or are in a folder that cannot be searched."""
        parts = self.linker[0], str(self.bitcode / "ocml.bc")
        return [part for part in parts if not os.access(part, os.F_OK)]

    def lay_out(self, folder: Path) -> Path:
        """Make `folder` look like the ROCm install that MLIR expects."""
        linker = folder / "llvm" / "bin" / "ld.lld"
        if not linker.exists():
            linker.parent.mkdir(parents=True)
            linker.write_text(f'#!/bin/sh\nexec {shlex.join(self.linker)} "$@"\n')
            linker.chmod(0o700)
            (folder / "amdgcn").mkdir()
            (folder / "amdgcn" / "bitcode").symlink_to(self.bitcode)
        return folder


def _inside_package(package: str, path: str) -> Path | None:
    """Find a file in a package without importing the package."""
    spec = importlib.util.find_spec(package)
    roots = spec.submodule_search_locations or [] if spec else []
    return next((Path(root, path) for root in roots if Path(root, path).exists()), None)


def users_rocm() -> tuple[Path, RocmTools]:
    """Return where the user's ROCm and its tools would be, whether or not they are there."""
    rocm = Path(os.environ.get("ROCM_PATH") or "/opt/rocm").absolute()
    return rocm, RocmTools((str(rocm / "llvm" / "bin" / "ld.lld"),), rocm / "amdgcn" / "bitcode")


def rocm_tools() -> RocmTools:
    """Use the tools of IREE's wheel, which is pinned and tested, or ROCm's if it is missing."""
    if wheel := _inside_package("iree", "compiler/_mlir_libs/iree-lld"):
        bitcode = wheel.parent / "iree_platform_libs" / "rocm"
        return RocmTools((str(wheel), "-flavor", "gnu"), bitcode)
    _, tools = users_rocm()
    if tools.missing():
        raise Error("no linker for AMD GPUs: install iree-base-compiler, or set ROCM_PATH")
    return tools


def cuda_toolkit() -> Path:
    """Find a folder with `bin/ptxas` and `nvvm/libdevice`."""
    ptxas = _inside_package("nvidia", "cuda_nvcc/bin/ptxas")
    if ptxas is None:
        raise Error("compiling for NVIDIA needs ptxas and libdevice: install rocfuse's cuda extra")
    return ptxas.parent.parent


def toolchain_version(target: Architecture) -> str | None:
    """Digest what decides a Program's bytes beside rocfuse's source, without importing any of it.

    Equal files give one digest wherever they lie. Return None if this machine cannot compile.
    """
    digest = hashlib.sha256()
    try:
        for path in (*_bindings(), *_tools(target)):
            digest.update(_sample(path))
    except (Error, ImportError, OSError):
        return None
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            digest.update(f"{package} {importlib.metadata.version(package)}".encode())
    return digest.hexdigest()


def _bindings() -> list[Path]:
    spec = importlib.util.find_spec(BINDINGS_PACKAGE)
    if spec is None or spec.origin is None:
        raise ImportError(BINDINGS_PACKAGE)
    return sorted(Path(spec.origin).parent.glob("_mlir/_mlir_libs/lib*PythonCAPI.so*"))


def _tools(target: Architecture) -> Iterator[Path]:
    if target.dialect == "rocdl":
        tools = rocm_tools()
        yield Path(tools.linker[0])
        yield from sorted(tools.bitcode.glob("oc[km]l.bc"))
    else:
        toolkit = cuda_toolkit()
        yield toolkit / "bin" / "ptxas"
        yield from sorted((toolkit / "nvvm" / "libdevice").glob("*.bc"))


def _sample(path: Path) -> bytes:
    with path.open("rb") as stream:
        start = stream.read(_SAMPLE_BYTES)
        size = stream.seek(0, os.SEEK_END)
        stream.seek(max(len(start), size - _SAMPLE_BYTES))
        return b"%d " % size + start + stream.read()
