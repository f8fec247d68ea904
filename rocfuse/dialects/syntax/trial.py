"""Trying MLIR's parser in another process first, with a ration of time and memory.

It trusts bytecode, and asserts on some mistakes in text, such as a negative axis to collapse.
"""

import resource
from bisect import bisect_left
from contextlib import suppress
from functools import partial
from pathlib import Path

from rocfuse import mlir
from rocfuse.mlir import ir
from rocfuse.support import isolation

SECONDS = 20
"""The CPU time limit. Each MiB of input adds one second."""
BYTES = 2 << 30
"""The memory limit. Each byte of input adds 64 bytes."""


def crash_on(text: bytes) -> str | None:
    """How the parser dies on `text`, if it does."""
    try:
        isolation.attempt(partial(_parse_and_discard, text))
    except isolation.Crashed as crash:
        return crash.message
    return None


def crashing_line(text: bytes) -> int:
    lines = text.rstrip().split(b"\n")

    def crashes(count: int) -> bool:
        return crash_on(b"\n".join(lines[:count])) is not None

    return bisect_left(range(len(lines)), True, key=crashes)


def outline(bytecode: bytes) -> bytes:
    """The module as text, without its constants' data."""
    return isolation.attempt(partial(_print_outline, bytecode))


def _parse_and_discard(text: bytes) -> bytes:
    _ration(len(text))
    with suppress(ir.MLIRError, RuntimeError):
        ir.Module.parse(text, mlir.new_context())
    return b""


def _print_outline(bytecode: bytes) -> bytes:
    _ration(len(bytecode))
    with mlir.native_errors():
        module = ir.Module.parse(bytecode, mlir.new_context())
    brief = {"large_elements_limit": 1, "large_resource_limit": 1}
    return bytes(module.operation.get_asm(binary=True, enable_debug_info=True, **brief))


def _ration(size: int) -> None:
    _lower(resource.RLIMIT_CPU, SECONDS + (size >> 20))
    with suppress(OSError):  # a sandbox may have no /proc
        in_use = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
        _lower(resource.RLIMIT_AS, in_use + BYTES + 64 * size)


def _lower(limit: int, to: int) -> None:
    soft, hard = resource.getrlimit(limit)
    if soft == resource.RLIM_INFINITY or to < soft:
        resource.setrlimit(limit, (to, hard))
