"""Which rocfuse this is. A checkout changes with every edit, so the number is not enough."""

import functools
import hashlib
import time
from collections.abc import Iterable
from pathlib import Path

VERSION = "0.1.0"
BINDINGS = "flydsl==0.5.0"

_IMPORTED_AT = time.time_ns()
_PACKAGE = Path(__file__).parents[1]
_GENERATOR = (
    "lowering/",
    "elements/",
    "dialects/",
    "types/",
    "targets/",
    "mlir.py",
    "support/traversal.py",
)


@functools.cache
def source_digest() -> str:
    """Digest rocfuse's source, independently of its location and of the Python version."""
    return _digest(_modules())


@functools.cache
def generator_version() -> str:
    """A digest of the source that decides a kernel's code. `tune` measures again if it changes."""
    return _digest(name for name in _modules() if name.startswith(_GENERATOR))[:16]


def source_was_edited() -> bool:
    """Whether the source changed since import, so the digests may not match the running code."""
    try:
        changes = [(_PACKAGE / name).stat().st_ctime_ns for name in _modules()]
    except OSError:
        return True
    now = time.time_ns()
    return any(_IMPORTED_AT < change <= now for change in changes)


@functools.cache  # the cache asks for each kernel that it stores
def _modules() -> list[str]:
    paths = _PACKAGE.rglob("[!.]*.py")  # an editor's lock file starts with a dot
    return sorted(path.relative_to(_PACKAGE).as_posix() for path in paths)


def _digest(modules: Iterable[str]) -> str:
    digest = hashlib.sha256(f"{VERSION} {BINDINGS}".encode())
    for name in modules:
        text = (_PACKAGE / name).read_bytes()
        digest.update(f"{name!a} {len(text)}\n".encode() + text)
    return digest.hexdigest()
