"""Running MLIR's own passes on a module that holds ops they do not know."""

import re

from rocfuse import mlir
from rocfuse.errors import Error
from rocfuse.mlir import ir, passmanager

_RESTRICTED = re.compile(r"restricted to '([\w.]+)'")


def _manager(element: str, context: ir.Context) -> passmanager.PassManager:
    manager = passmanager.PassManager("builtin.module", context)
    manager.add(element)
    return manager


def _complaint(element: str) -> str | None:
    try:
        _manager(element, mlir.new_context())
    except ValueError as problem:
        return str(problem)
    return None


def exists(name: str) -> bool:
    return "does not refer to a registered pass" not in (_complaint(name) or "")


def check(element: str) -> None:
    if complaint := _complaint(element):
        raise Error(f"cannot use '{element}': {complaint.splitlines()[0]}")


def nested(element: str) -> str:
    """A checked pass, inside the op that it runs on, as `mlir-opt` does for a flag."""
    if anchor := _RESTRICTED.search(_complaint(element) or ""):
        element = f"{anchor[1]}({element})"
    check(element)
    return element


def run(element: str, module: ir.Module) -> None:
    with mlir.native_errors():
        _manager(element, module.context).run(module.operation)
