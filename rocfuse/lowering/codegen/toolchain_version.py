"""What else, beside rocfuse's source, decides the bytes of a Program. This imports none of it."""

import hashlib
import importlib.metadata
import importlib.util
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rocfuse.lowering.codegen import toolchain
from rocfuse.support.errors import Error
from rocfuse.support.imports import BINDINGS_PACKAGE
from rocfuse.targets.architectures import Architecture

_PACKAGES = (BINDINGS_PACKAGE, "numpy", "onnx")
"""NumPy folds constants, and ONNX defines ops."""
_SAMPLE_BYTES = 1 << 19
"""A longer file is a program or a library, which is known by its size and its two ends."""


def toolchain_version(target: Architecture) -> str | None:
    """The same for equal files wherever they lie. None if this machine cannot compile."""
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
        tools = toolchain.rocm_tools()
        yield Path(tools.linker[0])
        yield from sorted(tools.bitcode.glob("oc[km]l.bc"))
    else:
        toolkit = toolchain.cuda_toolkit()
        yield toolkit / "bin" / "ptxas"
        yield from sorted((toolkit / "nvvm" / "libdevice").glob("*.bc"))


def _sample(path: Path) -> bytes:
    with path.open("rb") as stream:
        start = stream.read(_SAMPLE_BYTES)
        size = stream.seek(0, os.SEEK_END)
        stream.seek(max(len(start), size - _SAMPLE_BYTES))
        return b"%d " % size + start + stream.read()
