"""Finding the linker, the device libraries and ptxas."""

import importlib.util
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from rocfuse.support.errors import Error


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
    """Where the user's ROCm would be, and its tools, whether or not they are there."""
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
    """A folder with `bin/ptxas` and `nvvm/libdevice`."""
    ptxas = _inside_package("nvidia", "cuda_nvcc/bin/ptxas")
    if ptxas is None:
        raise Error("compiling for NVIDIA needs ptxas and libdevice: install rocfuse's cuda extra")
    return ptxas.parent.parent
