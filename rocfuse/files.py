"""Writing files so that a failure leaves the old contents in place."""

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rocfuse.errors import Error


def as_path(path: object, what: str = "path") -> Path:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"{what} must be the path of a file, not a {type(path).__name__}")
    if "\0" in (name := os.fsdecode(path)):
        raise Error(f"{what} {name!r} has a null character")
    return Path(name)


def refuse_overwriting(output: Path, *sources: Path | str | None) -> None:
    for source in filter(None, sources):
        # A model may name anything, and no file has a null character.
        if "\0" not in str(source) and os.path.realpath(output) == os.path.realpath(source):
            raise Error("the output would overwrite a file that it is made from", str(output))


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A stream whose contents replace the file that `path` leads to, once the block succeeds."""
    given = as_path(path)
    try:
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
    """Or after a power cut, the name could lead to contents that never reached the disk."""
    stream.flush()
    try:
        os.fsync(stream.fileno())
    except OSError as problem:
        if problem.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot
            raise


def is_partial(name: str) -> bool:
    return re.fullmatch(r"\.rocfuse-[0-9a-f]+\.partial", name) is not None
