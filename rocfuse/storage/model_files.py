"""Reading a model's file, and the files of weights that it names."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rocfuse.support.errors import Error
from rocfuse.types import limits
from rocfuse.types.datatypes import Array

BYTECODE_MAGIC = b"ML\xefR"

_PIECE_BYTES = 1 << 20
_NO_MODELS_FOLDER = Path("/dev")
"""This never counts as a model's folder, so a model at /dev/stdin cannot read /dev/shm."""


@dataclass(frozen=True)
class Extent:
    """Bytes of a file of weights, which is named as the model names it."""

    file: str
    offset: int
    size: int


def read_mlir(stream: BinaryIO) -> bytes:
    """Read a module's text or bytecode."""
    start = stream.read(len(BYTECODE_MAGIC))
    if start == BYTECODE_MAGIC:
        return _read_rest(stream, start, limits.MOST_BYTECODE_BYTES, "the bytecode")
    return _read_rest(stream, start, limits.MOST_TEXT_BYTES, "the text")


def read_onnx(stream: BinaryIO) -> bytes:
    return _read_rest(stream, b"", limits.MOST_ONNX_BYTES, "the ONNX file")


def _read_rest(stream: BinaryIO, start: bytes, most: int, what: str) -> bytes:
    """A file that is too large is refused unread, and a pipe as soon as it has given too much."""
    if stream.seekable():
        origin = stream.tell() - len(start)
        size = stream.seek(0, os.SEEK_END) - origin
        limits.require_size(size, most, what)
        stream.seek(origin)
        start = stream.read(max(size, 0))
    pieces, size = [start], len(start)
    while piece := stream.read(_PIECE_BYTES):
        pieces.append(piece)
        limits.require_size(size := size + len(piece), most, what)
    return b"".join(pieces)


def read_extent(extent: Extent, folders: Sequence[Path]) -> Array:
    """The file is in the first folder, and no link may lead out of the folders.

    The bytes are copied, since a map would change with the file. An Error's message is a clause,
    to follow the file's name.
    """
    name, offset, size = extent.file, extent.offset, extent.size
    try:
        path = _confined(folders[0] / name, folders)
        # Opening a pipe would wait for ever.
        if not path.is_file():
            raise Error("is not a regular file" if name else "is missing")
        with path.open("rb") as stream:
            if min(offset, size) >= 0 and offset + size <= stream.seek(0, os.SEEK_END):
                stream.seek(offset)
                if len(data := stream.read(size)) == size:  # or it has just been cut
                    return np.frombuffer(data, np.uint8)
        raise Error(f"has no {size} bytes at offset {offset}: that is past the end")
    except FileNotFoundError:
        raise Error("is missing") from None
    except (OSError, ValueError) as problem:
        raise Error(f"cannot be read: {getattr(problem, 'strerror', None) or problem}") from None


def _confined(path: Path, folders: Sequence[Path]) -> Path:
    allowed = {Path(os.path.realpath(folder)) for folder in folders} - {_NO_MODELS_FOLDER}
    # The lenient try keeps a message from telling which outside files exist. But it gives up at a
    # loop of links, and leaves any link after that unfollowed.
    for strict in (False, True):
        real = Path(os.path.realpath(path, strict=strict))
        if not any(map(real.is_relative_to, allowed)):
            raise Error("is outside the model's folder")
    return real
