"""Running MLIR's own passes on a module that holds ops they do not know."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from rocfuse import mlir
from rocfuse.dialects.syntax.forms import FORMS
from rocfuse.mlir import ir, passmanager
from rocfuse.support import isolation
from rocfuse.support.errors import Error

_RESTRICTED = re.compile(r"restricted to '([\w.]+)'")
_REGION_OPS = frozenset(name for name, form in FORMS.items() if form.has_region)


def _manager(element: str, context: ir.Context) -> passmanager.PassManager:
    manager = passmanager.PassManager("builtin.module", context)
    manager.add(element)
    return manager


def _build(element: str) -> bytes:
    _manager(element, mlir.new_context())
    return b""


def _complaint(element: str) -> str:
    """Say what is wrong with the text of a pipeline, if anything."""
    try:
        isolation.attempt(partial(_build, element))  # LLVM prints what is wrong with an option
    except Error as error:
        return error.message
    return ""


def exists(name: str) -> bool:
    return name.isascii() and "does not refer to a registered pass" not in _complaint(name)


def check(element: str) -> None:
    if complaint := _complaint(element):
        raise Error(f"cannot use '{element}': {complaint}")


def nested(element: str) -> str:
    """Check a pass and nest it in the op that it runs on, as `mlir-opt` does for a flag."""
    if anchor := _RESTRICTED.search(_complaint(element)):
        element = f"{anchor[1]}({element})"
    check(element)
    return element


def run(element: str, module: ir.Module) -> None:
    with mlir.native_errors(), _symbol_uses_visible(module.operation):
        _manager(element, module.context).run(module.operation)


@contextmanager
def _symbol_uses_visible(module: ir.Operation) -> Iterator[None]:
    """To MLIR an unknown op with one region may be a symbol table, and then no symbol's uses are
    known: some passes give up and some abort. So our region ops get a second, empty region.
    """
    found = _set_region_count(module, 2)
    yield
    if found:
        _set_region_count(module, 1)


def _set_region_count(module: ir.Operation, count: int) -> bool:
    ops = [op for op in mlir.ops_within(module) if op.name in _REGION_OPS]
    for old in reversed(ops):
        with old.location, ir.InsertionPoint(old):
            attributes = dict(old.attributes.items())
            new = ir.Operation.create(
                old.name, old.results.types, list(old.operands), attributes, regions=count
            )
        for block in list(old.regions[0].blocks):
            block.append_to(new.regions[0])
        for result, replacement in zip(old.results, new.results):
            result.replace_all_uses_with(replacement)
        old.erase()
    return bool(ops)
