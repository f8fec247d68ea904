"""Writing files so that nothing is lost: not the old contents on a failure, and never an input."""

import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from rocfuse.support.errors import Error

Kind = Literal[
    "model", "weights", "input", "plan", "program", "tuning database", "bundle",
    "results", "page", "report", "module", "reproducer",
]  # fmt: skip
"""What a file holds. A file may be rewritten in place only as what it was read as."""


class Source(NamedTuple):
    path: str
    kind: Kind


_guards: ContextVar[tuple[set[Source], ...]] = ContextVar("guards", default=())


def as_path(path: object, what: str = "path") -> Path:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"{what} must be the path of a file, not a {type(path).__name__}")
    if "\0" in (name := os.fsdecode(path)):
        raise Error(f"{what} {name!r} has a null character")
    return Path(name)


@contextmanager
def guarding(sources: Iterable[Source] = ()) -> Iterator[None]:
    """No output may replace `sources` in the block, nor any file that it goes on to `protect`."""
    token = _guards.set((*_guards.get(), set(sources)))
    try:
        yield
    finally:
        _guards.reset(token)


def protect(path: str | os.PathLike[str], kind: Kind) -> None:
    """Says that the work in hand depends on this file. Whatever reads a user's file calls this."""
    with suppress(OSError, ValueError):  # a model may name what no file can be called
        source = Source(os.path.realpath(path), kind)
        for guard in _guards.get():
            guard.add(source)


def protected() -> frozenset[Source]:
    """Return the protected files, for a result that may be written after the block ends."""
    return frozenset[Source]().union(*_guards.get())


def claim(path: str | os.PathLike[str], kind: Kind) -> None:
    """Refuses an output that would replace a protected file, or an output of another kind.

    `replacing` calls this. A command may call it sooner, so as not to fail after long work.
    """
    output = os.path.realpath(as_path(path))
    if os.path.exists(output) and not os.path.isfile(output):  # noqa: PTH110, PTH113
        return  # a device or a pipe loses nothing
    for source in sorted(protected()):
        if source.kind != kind and _is_same_file(source.path, output):
            raise Error(f"the output would overwrite the {source.kind}", str(path))
    protect(output, kind)


def _is_same_file(one: str, other: str) -> bool:
    """Compare the files, since real paths can differ through bind mounts or in letter case."""
    try:
        return Path(one).samefile(other)
    except OSError:
        return one == other


@contextmanager
def replacing(path: str | os.PathLike[str], kind: Kind) -> Iterator[BinaryIO]:
    """A stream whose contents replace the file that `path` leads to, once the block succeeds."""
    given = as_path(path)
    try:
        claim(path, kind)
        mode = None
        with suppress(FileNotFoundError):
            mode = given.stat().st_mode
        if mode is not None and not stat.S_ISREG(mode):
            # A device or a pipe, such as /dev/null, must be written to and not replaced.
            with given.open("wb") as stream:
                yield stream
        else:
            with replacing_entry(Path(os.path.realpath(given)), mode) as stream:
                yield stream
                _sync(stream)
    except (OSError, UnicodeEncodeError) as problem:
        reason = getattr(problem, "strerror", None) or problem
        raise Error(f"cannot write the file: {reason}", str(path)) from None


@contextmanager
def replacing_entry(path: Path, mode: int | None = None) -> Iterator[BinaryIO]:
    """Replaces whatever has this name in its folder, even a link. Raises OSError."""
    partial = path.with_name(f".rocfuse-{os.urandom(6).hex()}.partial")
    try:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with os.fdopen(os.open(partial, flags, 0o666 if mode is None else 0o600), "wb") as stream:
            if mode is not None:
                with suppress(OSError):  # some file systems have no modes
                    os.fchmod(stream.fileno(), stat.S_IMODE(mode))
            yield stream
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def _sync(stream: BinaryIO) -> None:
    """Flush to disk, or after a power cut the name could lead to contents that were lost."""
    stream.flush()
    try:
        os.fsync(stream.fileno())
    except OSError as problem:
        if problem.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot
            raise


def is_partial(name: str) -> bool:
    return re.fullmatch(r"\.rocfuse-[0-9a-f]+\.partial", name) is not None
