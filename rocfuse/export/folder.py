"""Putting an export into a folder: all of it or none, and over no file of the user's.

The folder keeps the digests of the files that exports have put there. Only a file that still has
its digest is ever replaced.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rocfuse.support.errors import Error

RECORD = ".rocfuse-export.json"
_FORMAT = "rocfuse export"
_MOST_RECORD_BYTES = 1 << 20
_ADVICE = "move it, or choose another folder"


@contextmanager
def filling(folder: Path, names: Iterable[str]) -> Iterator[Path]:
    """Gives a folder in which to write the named files. They move once the block succeeds."""
    names = list(names)
    try:
        with ExitStack() as undo:
            for missing in reversed([x for x in (folder, *folder.parents) if not x.exists()]):
                missing.mkdir(exist_ok=missing.name == "..")
                undo.callback(_remove_if_empty, missing)
            if not folder.is_dir():
                raise Error("this is not a folder", str(folder))
            _replaceable(folder, names)
            new, old = (folder / f".rocfuse-{os.urandom(6).hex()}.partial" for _ in range(2))
            undo.callback(shutil.rmtree, new, ignore_errors=True)
            undo.callback(_remove_if_empty, old)
            new.mkdir()
            yield new
            record = _replaceable(folder, names) | {name: _digest(new / name) for name in names}
            (new / RECORD).write_text(json.dumps({"format": _FORMAT, "files": record}, indent=1))
            old.mkdir()
            for name in (*names, RECORD):
                if (folder / name).exists():
                    _move(folder / name, old / name, undo)
                _move(new / name, folder / name, undo)
            undo.pop_all()
        for spent in (new, old):
            shutil.rmtree(spent, ignore_errors=True)
    except OSError as problem:
        raise Error(
            f"cannot write the export: {problem.strerror or problem}", str(folder)
        ) from None


def _move(source: Path, target: Path, undo: ExitStack) -> None:
    """The way back is noted first, since a signal may come just after the move."""
    undo.callback(_move_back, target, source)
    source.rename(target)


def _move_back(target: Path, source: Path) -> None:
    with suppress(FileNotFoundError):
        target.rename(source)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _replaceable(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Return the folder's record, once it is clear that each file may be written."""
    record = _read_record(folder / RECORD)
    for path in (folder / name for name in names):
        if not os.path.lexists(path):
            continue
        if path.name not in record or not _is_plain(path):
            raise Error(f"this file is not an export's; {_ADVICE}", str(path))
        if _digest(path) != record[path.name]:
            raise Error(f"this file has changed since it was exported; {_ADVICE}", str(path))
    return record


def _read_record(path: Path) -> dict[str, str]:
    if not os.path.lexists(path):
        return {}
    if _is_plain(path) and path.stat().st_size <= _MOST_RECORD_BYTES:
        with suppress(ValueError, RecursionError):
            match json.loads(path.read_bytes()):
                case {"format": kind, "files": dict(files)} if kind == _FORMAT:
                    return files
    raise Error(f"this file is not an export's; {_ADVICE}", str(path))


def _is_plain(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
