"""Writing files so that a failure leaves the old contents in place."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from rocfuse.errors import Error


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A stream whose contents replace `path` once the block has succeeded."""
    try:
        if Path(path).exists() and not Path(path).is_file():
            # A device or a pipe, such as /dev/null, must be written to and not replaced.
            with Path(path).open("wb") as stream:
                yield stream
            return
        final = Path(path).resolve()
        partial = final.with_name(f".rocfuse-{secrets.token_hex(6)}.partial")
        try:
            with partial.open("xb") as stream:
                yield stream
            if final.exists():
                shutil.copymode(final, partial)
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as problem:
        raise Error(f"cannot write the file: {problem.strerror}", str(path)) from None
