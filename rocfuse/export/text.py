"""Spelling C. A model's names enter the source only through `string` and `comment`."""

import re
from collections.abc import Iterable, Mapping

MOST_STRING_BYTES = 1000
"""Longer names are cut short. They only appear in messages, and C limits a literal's length."""
_MOST_COMMENT_CHARACTERS = 80
_PLAIN = frozenset(range(0x20, 0x7F)) - frozenset(b'"\\?')


def string(text: str) -> str:
    """An octal escape ends after three digits, and an escaped `?` starts no trigraph."""
    data = text.replace("\0", "\\0").encode(errors="backslashreplace")
    if len(data) > MOST_STRING_BYTES:
        data = data[: MOST_STRING_BYTES - 3].decode(errors="ignore").encode() + b"..."
    return '"' + "".join(chr(x) if x in _PLAIN else f"\\{x:03o}" for x in data) + '"'


def comment(text: str) -> str:
    """One line of ASCII, in which nothing opens or ends a comment or makes a trigraph."""
    line = text.encode("unicode_escape").decode()
    if len(line) > _MOST_COMMENT_CHARACTERS:
        line = line[: _MOST_COMMENT_CHARACTERS - 3] + "..."
    return "/* " + re.sub(r"(\*(?=/)|/(?=\*)|\?(?=\?))", r"\1 ", line) + " */"


def _spelled(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def braces(*items: object) -> str:
    return "{" + ", ".join(map(_spelled, items)) + "}"


def fields(**values: object) -> str:
    """A struct's initializer, which leaves out the fields that are zero or empty."""
    kept = ((key, x) for key, x in values.items() if x is not False and x not in ("0", "NONE"))
    return braces(*(f".{key} = {_spelled(x)}" for key, x in kept))


def numbers(items: Iterable[object]) -> str:
    """An `rf_list`."""
    listed = ", ".join(map(str, items))
    return f"LIST({listed})" if listed else "NONE"


class Source:
    """Definitions in the order that C needs, each of which is written once."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}
        self._counts: dict[str, int] = {}

    def constant(self, type: str, stem: str, value: str, brackets: str = "") -> str:
        """Define a constant, unless there is an equal one, and return its name."""
        if (key := (type, value, brackets)) not in self._names:
            number = self._counts[stem] = self._counts.get(stem, -1) + 1
            name = self._names[key] = f"{stem}_{number}"
            self.parts.append(f"static const {type} {name}{brackets} = {value};")
        return self._names[key]

    def array(self, type: str, stem: str, rows: Iterable[str]) -> str:
        """The count and the address of an array, which C does not allow to be empty."""
        listed = table(rows)
        return "NONE" if listed is None else f"ALL({self.constant(type, stem, listed, '[]')})"

    def record(self, type: str, stem: str, values: Mapping[str, object]) -> str:
        return self.constant(type, stem, designated(values))


def designated(values: Mapping[str, object]) -> str:
    """A struct's initializer with a line for each field."""
    return table(f".{key} = {_spelled(value)}" for key, value in values.items()) or "{0}"


def table(rows: Iterable[str]) -> str | None:
    """An initializer with a line for each row, or None if there are no rows."""
    lines = "".join(f"    {row},\n" for row in rows)
    return f"{{\n{lines}}}" if lines else None
