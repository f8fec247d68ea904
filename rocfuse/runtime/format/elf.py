"""Bounds checks on an ELF image. A driver is given only its address, and trusts its offsets.

Reading each kernel with pyelftools would double the time that a Program takes to load.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from rocfuse.support.errors import Error

MAGIC = b"\x7fELF"

_64_BIT_LITTLE_ENDIAN = b"\2\1"
_HEADER = struct.Struct("<32xQQ6xHHHHH")
_SEGMENT = struct.Struct("<8xQ16xQ16x")
_SECTION = struct.Struct("<II16xQQI20x")
_NOTE = struct.Struct("<III")
_NOTES, _NO_BITS = 7, 8


class _Section(NamedTuple):
    name: int
    type: int
    offset: int
    size: int
    link: int


def check(image: bytes) -> None:
    """Require every table, segment and section to lie in the image. Errors are clauses."""
    _sections(image)


def note(image: bytes, owner: bytes, type: int) -> bytes:
    """The contents of a note. This does `check` too."""
    for section in _sections(image):
        if section.type == _NOTES:
            for key, contents in _notes(_part(image, section.offset, section.size, "a section")):
                if key == (owner, type):
                    return contents
    raise Error(f"has no {owner.decode()} note")


def _sections(image: bytes) -> list[_Section]:
    header = _part(image, 0, _HEADER.size, "its header")
    if not header.startswith(MAGIC + _64_BIT_LITTLE_ENDIAN):
        raise Error("is not a 64-bit little-endian ELF file")
    segments_at, sections_at, *counts, names = _HEADER.unpack(header)
    for offset, size in _table(image, _SEGMENT, segments_at, *counts[:2]):
        _part(image, offset, size, "a segment")
    sections = [_Section(*row) for row in _table(image, _SECTION, sections_at, *counts[2:])]
    if max([names, *(section.link for section in sections)]) >= len(sections):
        raise Error("refers to a section that it does not have")
    for section in sections:
        if section.type != _NO_BITS:
            _part(image, section.offset, section.size, "a section")
        if section.name >= sections[names].size:
            raise Error("has a section's name past the end of the names")
    return sections


def _table(
    image: bytes, row: struct.Struct, offset: int, row_bytes: int, count: int
) -> Iterator[tuple[int, ...]]:
    if count and row_bytes != row.size:
        raise Error(f"has a table with rows of {row_bytes} bytes, not {row.size}")
    return row.iter_unpack(_part(image, offset, count * row.size, "a table"))


def _notes(section: bytes) -> Iterator[tuple[tuple[bytes, int], bytes]]:
    at = 0
    while at < len(section):
        owner_bytes, size, type = _NOTE.unpack(_part(section, at, _NOTE.size, "a note"))
        owner = _part(section, at := at + _NOTE.size, owner_bytes, "a note")
        at += owner_bytes + -owner_bytes % 4
        yield (owner.rstrip(b"\0"), type), _part(section, at, size, "a note")
        at += size + -size % 4


def _part(data: bytes, offset: int, size: int, what: str) -> bytes:
    if offset + size > len(data):
        raise Error(f"is too short for {what}")
    return data[offset : offset + size]
