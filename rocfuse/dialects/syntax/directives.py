"""The pieces that an op's custom syntax is made of. Each reads itself and writes itself."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from rocfuse.dialects.syntax.text import Cursor, Malformed, token

HEAD, INS, OUTS = "", "ins", "outs"
"""Groups of operands. The head is the parenthesis that holds the context."""

_VALUE = r"%[\w$.-]++(?:\s*+#\d++)?"
VALUES = rf"{_VALUE}(?:\s*+,\s*+{_VALUE})*+"
_SYMBOL = r'@(?:[A-Za-z_][\w$.]*+|"(?:[^"\\]|\\.)*+")'

_OPEN, _CLOSE, _COMMA, _COLON, _ANGLE = (token(re.escape(mark)) for mark in "(),:<")
_BRACE = token(r"\{(?!-#)")  # `{-#` opens a file's resources
_SEPARATOR = token("(:|->)")
_VALUES = token(f"({VALUES})")
_TYPE_NAME = token(r"(!?[A-Za-z_][\w$.]*+)")
_PLAIN_TYPE = token(r"(tensor<[\w?]++>)(?!\s*+,)")
_GROUP = token(rf"(\w++)\s*+(\()\s*+(?:({VALUES})\s*+(:)?)?")
_PLAIN_HEAD = token(rf"\(({VALUES})\)")


class Inexpressible(Exception):
    """The custom syntax cannot say what this op holds."""


@dataclass(slots=True)
class Parts:
    """The text fragments of one op."""

    values: dict[str, list[str]] = field(default_factory=dict)
    types: dict[str, list[str]] = field(default_factory=dict)
    """The types by group, like `values`. Those that the syntax implies may be missing."""
    named: dict[str, str] = field(default_factory=dict)
    """The attributes that have a place of their own in the syntax."""
    dictionary: list[str] = field(default_factory=list)
    """The entries for all other attributes."""
    results: list[str] = field(default_factory=list)
    region: tuple[int, int] | None = None
    """When reading, the offsets of what lies between the region's braces."""


BODY = "\1"
"""Stands for the inside of a region, which is translated where it is."""


class Directive(ABC):
    @abstractmethod
    def read(self, cursor: Cursor, parts: Parts) -> None:
        """Read this piece, or raise Malformed."""

    @abstractmethod
    def write(self, parts: Parts) -> str:
        """The text, with its leading space. Raises Inexpressible."""


def _split_values(text: str) -> list[str]:
    return text.split(", ") if text.count(",") == text.count(", ") else text.split(",")


def _read_values(cursor: Cursor) -> list[str]:
    return _split_values(cursor.expect(_VALUES, "an operand")[1])


def _read_types(cursor: Cursor) -> list[str]:
    """Read a list of types that has no brackets around it."""
    if plain := cursor.accept(_PLAIN_TYPE):
        return [plain[1]]
    types: list[str] = []
    while not types or cursor.accept(_COMMA):
        start = cursor.expect(_TYPE_NAME, "a type").start(1)
        if cursor.accept(_ANGLE):
            cursor.until_closed(cursor.at - 1)
        types.append(cursor.text[start : cursor.at])
    return types


def _require_a_type_each(values: list[str], types: list[str], offset: int) -> None:
    if len(values) != len(types):
        wanted = f"{len(values)} type{'s' * (len(values) != 1)}"
        raise Malformed(f"expected {wanted}, one for each operand, but found {len(types)}", offset)


def _typed(values: list[str], types: list[str]) -> str:
    return f"{', '.join(values)} : {', '.join(types)}" if values else ""


class Head(Directive):
    """`(%ctx, %n)`, or with `typed` `(%ctx, %x : type)`, where `%x` is the op's one input."""

    def __init__(self, typed: bool = False) -> None:
        self.typed = typed

    def read(self, cursor: Cursor, parts: Parts) -> None:
        if not self.typed and (plain := cursor.accept(_PLAIN_HEAD)):
            parts.values[HEAD] = _split_values(plain[1])
            return
        cursor.expect(_OPEN, "'(' and the context")
        parts.values[HEAD] = _read_values(cursor)
        if self.typed:
            LastOperandType().read(cursor, parts)
        cursor.expect(_CLOSE, "')'")

    def write(self, parts: Parts) -> str:
        typed = [_typed(parts.values[INS], parts.types[INS])] if self.typed else []
        return f"({', '.join(parts.values[HEAD] + typed)})"


class LastOperandType(Directive):
    """`: type`, of the operand that ends the head. That operand is the op's one input."""

    def read(self, cursor: Cursor, parts: Parts) -> None:
        colon = cursor.expect(_COLON, "':' and the operand's type")
        parts.values[INS], parts.types[INS] = [parts.values[HEAD].pop()], _read_types(cursor)
        _require_a_type_each(parts.values[INS], parts.types[INS], colon.end() - 1)

    def write(self, parts: Parts) -> str:
        return f" : {parts.types[INS][0]}"


class HeadWithInput(Head):
    """`(%ctx, %x)`, where a `LastOperandType` follows."""

    def write(self, parts: Parts) -> str:
        return f"({', '.join(parts.values[HEAD] + parts.values[INS])})"


class Group(Directive):
    """`keyword(%a, %b : type, type)`"""

    def __init__(self, keyword: str, optional: bool = False) -> None:
        self.keyword = keyword
        self.optional = optional

    def read(self, cursor: Cursor, parts: Parts) -> None:
        start = cursor.at
        match = cursor.accept(_GROUP)
        if match is None or match[1] != self.keyword:
            cursor.at = start
            if self.optional:
                return
            raise cursor.complaint(f"expected '{self.keyword}(...)'")
        if match[3] is None:
            cursor.expect(_CLOSE, "an operand")
            return
        if match[4] is None:
            raise cursor.complaint("expected ':' and the operands' types")
        values = parts.values[self.keyword] = _split_values(match[3])
        types = parts.types[self.keyword] = cursor.items(cursor.until_closed(match.start(2)))
        _require_a_type_each(values, types, match.start(4))

    def write(self, parts: Parts) -> str:
        values = parts.values[self.keyword]
        if self.optional and not values:
            return ""
        return f" {self.keyword}({_typed(values, parts.types[self.keyword])})"


class BareInputs(Directive):
    """`%a, %b : type, type`, or nothing."""

    def read(self, cursor: Cursor, parts: Parts) -> None:
        if match := cursor.accept(_VALUES):
            colon = cursor.expect(_COLON, "':' and the operands' types")
            parts.values[INS], parts.types[INS] = _split_values(match[1]), _read_types(cursor)
            _require_a_type_each(parts.values[INS], parts.types[INS], colon.end() - 1)

    def write(self, parts: Parts) -> str:
        return f" {_typed(parts.values[INS], parts.types[INS])}".rstrip()


class Symbol(Directive):
    """`keyword @name`"""

    def __init__(self, attribute: str, keyword: str = "") -> None:
        self.attribute = attribute
        self.prefix = f"{keyword} ".lstrip()
        self.pattern = token(rf"{keyword}\s*+({_SYMBOL})")

    def read(self, cursor: Cursor, parts: Parts) -> None:
        match = cursor.expect(self.pattern, f"'{self.prefix}@name'")
        parts.named[self.attribute] = cursor.text[match.start(1) : match.end(1)]

    def write(self, parts: Parts) -> str:
        symbol = parts.named.get(self.attribute, "")
        if not re.fullmatch(_SYMBOL, symbol):
            raise Inexpressible
        return f" {self.prefix}{symbol}"


class Number(Directive):
    """`attribute(3)`, an i32."""

    def __init__(self, attribute: str) -> None:
        self.attribute = attribute
        self.pattern = token(rf"{attribute}\s*+\(\s*+(-?\w++)\s*+\)")

    def read(self, cursor: Cursor, parts: Parts) -> None:
        match = cursor.expect(self.pattern, f"'{self.attribute}(number)'")
        parts.named[self.attribute] = f"{match[1]} : i32"

    def write(self, parts: Parts) -> str:
        number, _, kind = parts.named.get(self.attribute, "").partition(" : ")
        if kind != "i32":
            raise Inexpressible
        return f" {self.attribute}({number})"


class Dictionary(Directive):
    """`{name = value}`, or nothing."""

    def read(self, cursor: Cursor, parts: Parts) -> None:
        if cursor.accept(_BRACE):
            parts.dictionary = cursor.items(cursor.until_closed(cursor.at - 1))

    def write(self, parts: Parts) -> str:
        return f" {{{', '.join(parts.dictionary)}}}" if parts.dictionary else ""


class Results(Directive):
    """`: type, type` or `-> type, type`. Unless there must be one, there may be none."""

    def __init__(self, separator: str, *, one: bool = False, parenthesised: bool = False) -> None:
        self.separator = separator
        self.one = one
        self.parenthesised = parenthesised

    def read(self, cursor: Cursor, parts: Parts) -> None:
        match = cursor.accept(_SEPARATOR)
        if match is None:
            if self.one:
                raise cursor.complaint(f"expected '{self.separator}' and the result type")
            return
        if match[1] != self.separator:
            message = f"expected '{self.separator}' before the result type, not '{match[1]}'"
            raise Malformed(message, match.start(1))
        if self.separator == "->" and cursor.accept(_OPEN):
            parts.results = cursor.items(cursor.until_closed(cursor.at - 1))
        else:
            parts.results = _read_types(cursor)
        if self.one and len(parts.results) != 1:
            raise Malformed("expected one result type", match.start(1))

    def write(self, parts: Parts) -> str:
        has_function_type = any(result.startswith("(") for result in parts.results)
        if has_function_type or (self.one and len(parts.results) != 1):
            raise Inexpressible
        if not parts.results:
            return ""
        types = ", ".join(parts.results)
        return f" {self.separator} " + (f"({types})" if self.parenthesised else types)


class Region(Directive):
    """`{ ops }`"""

    def read(self, cursor: Cursor, parts: Parts) -> None:
        start = cursor.expect(_BRACE, "'{' and a region").end()
        cursor.until_closed(start - 1)
        parts.region = (start, cursor.at - 1)

    def write(self, parts: Parts) -> str:
        return f" {{{BODY}}}"
