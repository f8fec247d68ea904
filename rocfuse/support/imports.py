"""Packages that are slow to import, or may be missing."""

import importlib.util
import sys
from typing import Any

from rocfuse.support.errors import Error

BINDINGS_PACKAGE = "flydsl"


def has_mlir() -> bool:
    """Look for the bindings without importing them. A machine that only runs may lack them."""
    try:
        return importlib.util.find_spec(BINDINGS_PACKAGE) is not None
    except ImportError:
        return False


def import_bindings() -> None:
    defer_package(BINDINGS_PACKAGE)  # its DSL imports PyTorch, if that is installed
    importlib.import_module(f"{BINDINGS_PACKAGE}._mlir.ir")


def require_mlir(purpose: str) -> None:
    try:
        import_bindings()
    except ImportError as problem:
        raise Error(f"{purpose} needs the MLIR bindings: {problem}") from None


def defer_package(name: str) -> None:
    """Let the submodules of a package be imported without running its `__init__`.

    That runs when someone first asks for a name which it defines, so other users of the package in
    this process still get all of it.
    """
    if name in sys.modules:
        return
    spec = importlib.util.find_spec(name)
    if spec is None or spec.loader is None:
        return
    package, loader = importlib.util.module_from_spec(spec), spec.loader

    def finish(attribute: str) -> Any:
        # Libraries probe every module for these, and `inspect` does so for `__wrapped__`.
        if attribute.startswith("_") and attribute not in ("__all__", "__version__"):
            raise AttributeError(f"module '{name}' has no attribute '{attribute}'")
        if vars(package).pop("__getattr__", None):
            loader.exec_module(package)
        return getattr(package, attribute)

    vars(package)["__getattr__"] = finish
    sys.modules.setdefault(name, package)
