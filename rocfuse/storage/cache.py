"""A folder of entries that are named by their keys, and that any process may share or lose.

There are no locks. An entry appears whole, by a rename, and carries a checksum that is checked on
every read. One that fails it is a miss, and the rebuilt entry replaces it.
"""

import hashlib
import os
import re
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rocfuse.support import files
from rocfuse.support.version import source_digest, source_was_edited

LIMIT_BYTES = 2 << 30

_MAGIC = b"rocfuse cache 1\n"
_HEADER_BYTES = len(_MAGIC) + hashlib.sha256().digest_size
_ENTRY = re.compile(r"[0-9a-f]{64}")
_ABANDONED_SECONDS = 3600


class Usage(NamedTuple):
    entries: int
    bytes: int
    limit: int


def cache_folder() -> Path:
    """The cache and the tuning database live here. It may be missing or read-only."""
    if chosen := os.environ.get("ROCFUSE_CACHE_DIR"):
        return Path(chosen).absolute()
    try:
        return Path.home() / ".cache" / "rocfuse"
    except RuntimeError:
        return Path("/nonexistent/.cache/rocfuse")  # a user with no home: writing only warns


def key_of(*parts: object) -> str:
    """`parts` are plain data. rocfuse's own source is part of every key."""
    return hashlib.sha256(ascii((source_digest(), *parts)).encode()).hexdigest()


@dataclass
class Cache:
    """One compile's use of the folder. After a write has failed, it warns and only reads."""

    folder: Path = field(default_factory=lambda: cache_folder() / "cache")
    limit: int = LIMIT_BYTES
    _is_writable: bool = field(default=True, init=False)
    _has_grown: bool = field(default=False, init=False)

    def __enter__(self) -> "Cache":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._has_grown:
            self._trim()

    def read(self, key: str) -> memoryview | None:
        path = self.folder / key
        try:
            if not path.is_file() or path.stat().st_size > self.limit:
                return None
            data = memoryview(path.read_bytes())
        except OSError:
            return None
        contents = data[_HEADER_BYTES:]
        if data[:_HEADER_BYTES] != _header(key, [contents]):
            return None
        with suppress(OSError):
            os.utime(path)  # so that it is the last to be evicted
        return contents

    def write(self, key: str, parts: Sequence[memoryview]) -> None:
        """The entry is `parts` joined. One that would push out most others is not kept."""
        if not self._is_writable or sum(part.nbytes for part in parts) > self.limit // 4:
            return
        if source_was_edited():
            self._is_writable = False
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with files.replacing_entry(self.folder / key) as stream:
                stream.writelines([_header(key, parts), *parts])
            self._has_grown = True
        except OSError as problem:
            self._is_writable = False
            reason = problem.strerror or problem
            warnings.warn(f"cannot write to the cache in {self.folder}: {reason}", stacklevel=1)

    def usage(self) -> Usage:
        sizes = [status.st_size for name, status in self._files() if _ENTRY.fullmatch(name)]
        return Usage(len(sizes), sum(sizes), self.limit)

    def _trim(self) -> None:
        """Removes what killed processes left half written, and the entries unused for longest."""
        room = self.limit
        for name, status in sorted(self._files(), key=lambda file: -file[1].st_mtime_ns):
            if _ENTRY.fullmatch(name):
                room -= status.st_size
                is_unwanted = room < 0
            else:
                is_old = status.st_mtime < time.time() - _ABANDONED_SECONDS
                is_unwanted = is_old and files.is_partial(name)
            if is_unwanted:
                with suppress(OSError):
                    (self.folder / name).unlink()

    def _files(self) -> list[tuple[str, os.stat_result]]:
        found = []
        with suppress(OSError), os.scandir(self.folder) as listing:
            for file in listing:
                with suppress(OSError):  # another process has just removed it
                    found.append((file.name, file.stat(follow_symlinks=False)))
        return found


def _header(key: str, parts: Sequence[memoryview]) -> bytes:
    """The checksum covers the key, so that an entry under another's name is damaged too."""
    checksum = hashlib.sha256(key.encode())
    for part in parts:
        checksum.update(part)
    return _MAGIC + checksum.digest()
