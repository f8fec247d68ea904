"""Checking the arguments of `rocfuse.tune`, and finding the kernels that its source stands for."""

import inspect
import os
import zipfile
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from rocfuse.runtime.format import archive
from rocfuse.runtime.format.manifest import Manifest
from rocfuse.runtime.program import Program
from rocfuse.support import files
from rocfuse.support.choices import require_choice
from rocfuse.support.errors import Error
from rocfuse.support.imports import require_mlir
from rocfuse.targets.architectures import architecture
from rocfuse.tuning.candidates import SPACES


def file_named_by(source: object) -> Path | None:
    # MLIR text is too long for a name, and `Path.is_file` would raise.
    if isinstance(source, str | os.PathLike) and os.path.isfile(source):  # noqa: PTH113
        return Path(source)
    return None


def manifest_of(
    source: object, path: Path | None, arch: str | None, options: dict[str, Any]
) -> Manifest:
    require_mlir("building candidates")
    if isinstance(source, Program):
        manifest = source.manifest
    elif path is not None and not is_model(source, path):
        manifest = archive.read(path, with_parameters=False).manifest
    else:
        return compiled_model(source, arch, options).manifest
    is_its_own = arch is not None and architecture(arch).name == manifest.arch
    refuse("a compiled program", arch=None if is_its_own else arch, **options)
    return manifest


def is_model(source: object, path: Path | None) -> bool:
    is_saved = path is not None and (path.suffix == ".rocfuse" or zipfile.is_zipfile(path))
    return not isinstance(source, Program) and not is_saved


def compiled_model(source: object, arch: str | None, options: dict[str, Any]) -> Program:
    from rocfuse.driver.compiler import compile

    if arch is None:
        raise Error("tuning a model needs its target, such as arch='gfx942'")
    for name in sorted(options.keys() - inspect.signature(compile).parameters.keys()):
        raise Error(f"neither tune nor compile has the argument '{name}'")
    return compile(source, arch, **options)


def refuse(what: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise Error(f"'{name}' does not apply to {what}")


def require_types(
    space: object, budget: object, executor: object, progress: object, **paths: object
) -> None:
    if space is not None:
        require_choice("space", space, list(SPACES))
    if budget is not None and not (isinstance(budget, int | float) and budget > 0):
        raise Error(f"the budget must be a positive number of seconds, not {budget!r}")
    if not callable(progress):
        raise Error(f"progress must be a function, not {progress!r}")
    if not isinstance(executor, Executor | None):
        raise Error(f"executor must be a concurrent.futures.Executor, not {executor!r}")
    for name, path in paths.items():
        if path is not None:
            files.as_path(path, name)
