"""The zips that rocfuse stores. One JSON member, the index, names the format and its version."""

import json
import os
import reprlib
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocfuse.support import files
from rocfuse.support.errors import Error, reading

MAX_MEMBER_BYTES = 256 << 20
_CHUNK_BYTES = 1 << 22
_DAMAGE: tuple[type[Exception], ...] = (
    *(zipfile.BadZipFile, zlib.error, struct.error),
    *(EOFError, OverflowError, RuntimeError, ValueError),
)


@dataclass(frozen=True)
class ZipFormat:
    name: str
    """The value of `format` in the index."""
    noun: str
    kind: files.Kind
    index: str
    versions: tuple[int, ...]
    """The versions that can be read, the newest last."""
    remedy: str
    """How to get a file that can be read."""
    compression: int = zipfile.ZIP_DEFLATED
    damage: tuple[type[Exception], ...] = ()
    """What else a damaged file can raise while it is open."""

    def recognizes(self, path: Path) -> bool:
        """Whether the file has this format's index. A pipe is left unread."""
        with suppress(OSError, *_DAMAGE):
            if path.is_file():
                with zipfile.ZipFile(path) as archive:
                    return self.index in archive.namelist()
        return False

    @contextmanager
    def writing(self, path: str | os.PathLike[str]) -> Iterator["ZipWriter"]:
        with files.replacing(path, self.kind) as stream, zipfile.ZipFile(stream, "w") as archive:
            yield ZipWriter(self, archive)

    @contextmanager
    def reading(self, path: Path) -> Iterator["ZipReader"]:
        """Whatever a damaged file causes in the block becomes an Error that names the file."""
        files.protect(path, self.kind)
        damage = (*_DAMAGE, *self.damage)
        with reading(path, damage, "the file is damaged or cut short"), path.open("rb") as stream:
            if stream.read(2) != b"PK":
                raise Error(f"not a {self.noun}")
            try:
                with zipfile.ZipFile(stream) as archive:
                    yield ZipReader(self, archive, stream.seek(0, os.SEEK_END))
            except MemoryError:
                raise Error("not enough memory to load the file") from None


@dataclass(frozen=True)
class ZipWriter:
    format: ZipFormat
    archive: zipfile.ZipFile

    def write(self, name: str, data: bytes | str) -> None:
        self.archive.writestr(_entry(name), data, self.format.compression)

    def write_uncompressed(self, name: str, data: memoryview) -> None:
        with self.archive.open(_entry(name), "w", force_zip64=True) as sink:
            sink.write(data)


def _entry(name: str) -> zipfile.ZipInfo:
    """Make a member with no trace of when or where it was written."""
    entry = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
    entry.create_system, entry.external_attr = 3, 0o100644 << 16
    return entry


@dataclass(frozen=True)
class ZipReader:
    format: ZipFormat
    archive: zipfile.ZipFile
    file_bytes: int

    def __contains__(self, name: str) -> bool:
        return name in self.archive.NameToInfo

    def index(self) -> dict[str, Any]:
        """Read the index, and check its format and version."""
        format = self.format
        if format.index not in self:
            raise Error(f"not a {format.noun}: it has no {format.index}; {format.remedy}")
        if len(self.archive.NameToInfo) < len(self.archive.infolist()):
            raise zipfile.BadZipFile("two members have one name")
        data = json.loads(self.read(format.index))
        if not isinstance(data, dict) or data.get("format") != format.name:
            raise Error(f"not a {format.noun}: its {format.index} is of another kind")
        version, newest = data.get("version"), format.versions[-1]
        if type(version) is not int:
            raise Error(f"the format version cannot be {reprlib.repr(version)}")
        if version not in format.versions:
            advice = "upgrade rocfuse" if version > newest else format.remedy
            raise Error(f"the file has format version {version}, not {newest}; {advice}")
        return data

    def size(self, name: str) -> int:
        if name not in self:
            raise zipfile.BadZipFile(f"member {name} is missing")
        entry = self.archive.getinfo(name)
        methods = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, self.format.compression
        if entry.compress_type not in methods:
            raise zipfile.BadZipFile(f"member {name} is neither stored nor deflated")
        return entry.file_size

    def read(self, name: str, most_bytes: int = MAX_MEMBER_BYTES) -> bytes:
        if self.size(name) > most_bytes:
            raise Error(f"member {name} is larger than {most_bytes >> 20} MiB")
        return self.read_array(name).tobytes()

    def read_array(self, name: str) -> NDArray[np.uint8]:
        """Read in pieces, to hold a large weight only once. The last piece checks the CRC-32."""
        data = np.empty(self.size(name), np.uint8)
        with self.archive.open(name) as source:
            for start in range(0, max(data.size, 1), _CHUNK_BYTES):
                piece = np.frombuffer(source.read(_CHUNK_BYTES), np.uint8)
                if piece.size != min(_CHUNK_BYTES, data.size - start):
                    raise zipfile.BadZipFile(f"member {name} ends early")
                data[start : start + piece.size] = piece
        return data
