"""Running MLIR's own passes on a module that holds ops they do not know."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from rocfuse import mlir
from rocfuse.dialects.syntax.forms import PREFIXES
from rocfuse.mlir import ir, passmanager
from rocfuse.support import isolation
from rocfuse.support.errors import Error

_RESTRICTED = re.compile(r"restricted to '([\w.]+)'")
_STATISTICS = re.compile(rb"===-+===\n +\.\.\. Pass statistics report \.\.\.\n===-+===\n")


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


def anchors_of(element: str) -> tuple[str, ...]:
    """The op that a pass runs on, unless that is the module. `mlir-opt` nests a flag in it."""
    anchor = _RESTRICTED.search(_complaint(element))
    return (anchor[1],) if anchor else ()


def run(element: str, module: ir.Module, verifies: bool = True, counts: bool = False) -> None:
    """If it `counts`, MLIR prints the pass's statistics."""
    manager = _manager(element, module.context)
    manager.enable_verifier(verifies)
    if counts:
        manager.enable_statistics()
    with mlir.native_errors(), _symbol_uses_visible(module.operation):
        manager.run(module.operation)


def describe(element: str) -> tuple[str, str]:
    """The name of a pass's class, and the pass with all its options. A pipeline stays as given."""
    title, _, text = isolation.attempt(partial(_description, element)).decode().partition("\n")
    return title, text


def _description(element: str) -> bytes:
    """Only a report gives the class. Nested in a module that is not there, the pass never runs."""
    context = mlir.new_context()
    manager = _manager(f"builtin.module({element})", context)
    manager.enable_statistics()
    with _report() as lines, suppress(ir.MLIRError):
        manager.run(ir.Module.parse("", context).operation)
    titles = [line for line in lines if not line.startswith(("'", "(S)"))]
    title, text = (titles[0], str(manager)) if len(titles) == 1 else ("Pipeline", element)
    while nested := re.fullmatch(r"[\w.]+\((.*)\)", text, re.DOTALL):
        text = nested[1]
    return f"{title}\n{text}".encode()


@contextmanager
def statistics() -> Iterator[list[str]]:
    """Collect the counters of the passes that run in the block. The list is filled at its end."""
    counters: list[str] = []
    with _report() as lines:
        yield counters
    counters += (line for line in lines if line.startswith("(S)"))


@contextmanager
def _report() -> Iterator[list[str]]:
    """MLIR writes its report straight to the file descriptor. Whatever else it says passes on."""
    lines: list[str] = []
    sys.stderr.flush()
    with tempfile.TemporaryFile() as said, os.fdopen(os.dup(2), "wb") as original:
        os.dup2(said.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(original.fileno(), 2)
            said.seek(0)
            others, *report = _STATISTICS.split(said.read())
            original.write(others)
            lines += filter(None, map(str.strip, b"".join(report).decode().splitlines()))


@contextmanager
def _symbol_uses_visible(module: ir.Operation) -> Iterator[None]:
    """To MLIR an unknown op with one region may be a symbol table, and then no symbol's uses are
    known: some passes give up and some abort. So our region ops get a second, empty region.
    """
    ours = (op for op in mlir.ops_within(module) if op.name.startswith(PREFIXES))
    names = {op.name for op in ours if len(op.regions) == 1}
    _set_region_count(module, names, 2)
    try:
        yield
    finally:
        _set_region_count(module, names, 1)


def _set_region_count(module: ir.Operation, names: set[str], count: int) -> None:
    def is_due(op: ir.Operation) -> bool:
        if op.name not in names or len(op.regions) != 3 - count:
            return False
        return count == 2 or not len(op.regions[1].blocks)

    ops = list(filter(is_due, mlir.ops_within(module))) if names else []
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
