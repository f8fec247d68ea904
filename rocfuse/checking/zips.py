"""Reading the zips that carry kernels to a machine with a GPU."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rocfuse.runtime.format.archive import MAX_MEMBER_BYTES
from rocfuse.support.errors import Error, reading

_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError),
    *(LookupError, RuntimeError, TypeError, ValueError),
)


@contextmanager
def opened(path: Path, what: str) -> Iterator[zipfile.ZipFile]:
    """Whatever a damaged file causes in the block becomes an Error that names the file."""
    with (
        reading(path, _DAMAGE, f"not a {what}, or a damaged one"),
        zipfile.ZipFile(path) as archive,
    ):
        yield archive


def read(archive: zipfile.ZipFile, member: str, most_bytes: int = MAX_MEMBER_BYTES) -> bytes:
    if archive.getinfo(member).file_size > most_bytes:
        raise Error(f"member {member} is larger than {most_bytes >> 20} MiB")
    return archive.read(member)
