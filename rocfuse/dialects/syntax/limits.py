"""Refusing text that would crash MLIR, whose parser and printer recurse, or its bindings."""

import re
import string
from typing import NamedTuple

import numpy as np

from rocfuse.dialects.syntax.text import WHITESPACE, Cursor, Malformed, token
from rocfuse.support.errors import Error
from rocfuse.types import limits
from rocfuse.types.datatypes import DYNAMIC, Array

MOST_NESTING = 256
"""The deepest nesting of brackets, counting those that aliases stand for."""
MOST_OPERATORS = 1024
"""The most operators in one affine expression."""
MOST_EXPANSIONS = 2**24
"""The most alias expansions within one alias."""
MOST_DIGITS = 1024
"""The most digits in one number. MLIR's time grows much faster than their count."""

_STEPS = bytes(1 if chr(n) in "([{<" else 255 if chr(n) in ")]}>" else 0 for n in range(256))
_OPERATORS = bytes(1 if chr(n) in "+-*" else 2 if chr(n) in ",:=" else 0 for n in range(256))
_DIGITS = bytes(chr(n) in string.hexdigits for n in range(256))
_SHAPED = re.compile(r"<\s*+((?:[\d?]++\s*+x\s*+)++)[a-z]*+(\d{0,8})", re.ASCII)
_WORD_OPERATOR = re.compile(r"(?:mod|div)(?!\w)")
_ALIAS = re.compile(r"[#!][\w$-]++")
_ALIAS_DEFINITION = re.compile(r"([#!][\w$-]++)\s*+=\s*+(loc\b)?")
_HIGH_ESCAPE = re.compile(r"\\[89a-fA-F][0-9a-fA-F]")
_ESCAPE = re.compile(r"\\([0-9a-fA-F]{2})|\\.")
_AFTER_A_NAME = token(r"(?:[(=]|:\s*+\d)")


class _Alias(NamedTuple):
    depth: int
    expansions: int
    size: int


def check(cursor: Cursor) -> None:
    """Raise Malformed if the text exceeds a limit."""
    masked = cursor.masked
    offsets, depths = _brackets(masked)
    too_deep = offsets[depths > MOST_NESTING]
    if too_deep.size:
        raise _nesting_complaint(int(too_deep[0]))
    _check_aliases(masked, offsets, depths)
    _check_expressions(masked)
    _check_numbers(masked)
    _check_shapes(masked)
    _check_names(cursor.text, masked)


def _nesting_complaint(offset: int) -> Malformed:
    return Malformed(f"nesting is deeper than the limit of {MOST_NESTING} levels", offset)


def _marks(text: str, table: bytes) -> tuple[Array, Array]:
    """The offsets of the characters that have a code in `table`, and their codes."""
    codes = np.frombuffer(text.encode("latin-1").translate(table), np.int8)
    offsets = np.flatnonzero(codes)
    return offsets, codes[offsets]


def _brackets(masked: str) -> tuple[Array, Array]:
    """Each bracket's offset, and the depth after it."""
    for operator in ("->", "<=", ">="):
        masked = masked.replace(operator, "  ")
    offsets, steps = _marks(masked, _STEPS)
    depths = np.cumsum(steps, dtype=np.int64)
    # A stray closing bracket earns no credit.
    return offsets, depths - np.minimum(np.minimum.accumulate(depths), 0)


def _check_aliases(masked: str, offsets: Array, depths: Array) -> None:
    """A definition is taken to use all up to the next one, which can only overstate it."""
    definitions = list(_ALIAS_DEFINITION.finditer(masked))
    if not definitions:
        return
    starts = [definition.start() for definition in definitions]
    own_depths = np.maximum.reduceat(np.append(depths, 0), np.searchsorted(offsets, starts))
    known: dict[str, _Alias] = {}
    for definition, end, own in zip(definitions, [*starts[1:], len(masked)], own_depths.tolist()):
        used = [known[a] for a in _ALIAS.findall(masked, definition.end(), end) if a in known]
        depth = own + max((alias.depth for alias in used), default=0)
        if used and depth > MOST_NESTING:
            raise _nesting_complaint(definition.start())
        end_of_line = masked.find("\n", definition.end(), end)
        size = (end if end_of_line < 0 else end_of_line) - definition.end()
        expansions = 1 + sum(alias.expansions for alias in used)
        alias = _Alias(depth, expansions, size + sum(alias.size for alias in used))
        # Locations are printed with their aliases, so they never expand.
        known[definition[1]] = alias = _Alias(depth, 0, 0) if definition[2] else alias
        if alias.expansions > MOST_EXPANSIONS or alias.size > limits.MOST_TEXT_BYTES:
            most = f"{MOST_EXPANSIONS} aliases or {limits.MOST_TEXT_BYTES >> 30} GiB"
            raise Malformed(f"this expands to more than the limit of {most}", definition.start())


def _check_expressions(masked: str) -> None:
    offsets, codes = _marks(_WORD_OPERATOR.sub("  +", masked), _OPERATORS)
    first = codes.tobytes().find(b"\1" * (MOST_OPERATORS + 1))
    if first >= 0:
        message = f"an expression has more than the limit of {MOST_OPERATORS} operators"
        raise Malformed(message, int(offsets[first]))


def _check_numbers(masked: str) -> None:
    first = masked.encode("latin-1").translate(_DIGITS).find(b"\1" * (MOST_DIGITS + 1))
    if first >= 0:
        raise Malformed(f"a number has more than the limit of {MOST_DIGITS} digits", first)


def _check_shapes(masked: str) -> None:
    for spelled in dict.fromkeys(_SHAPED.findall(masked)):
        extents, bits = spelled
        shape = tuple(DYNAMIC if "?" in n else int(n) for n in extents.split("x")[:-1])
        try:
            limits.require_tensor(shape, max(int(bits or 0) // 8, 1))
        except Error as error:
            first = next(match for match in _SHAPED.finditer(masked) if match.groups() == spelled)
            raise Malformed(f"the input {error.message}", first.start(1)) from None


def _check_names(text: str, masked: str) -> None:
    """A string's escapes may spell any bytes, but the bindings abort on a name that is not text."""
    at = 0
    while match := _HIGH_ESCAPE.search(text, at):
        at = match.end()
        if masked[match.start()] != "_":
            continue
        start, at = masked.rfind('"', 0, at), masked.find('"', at) + 1 or len(masked)
        before = masked[max(start - 80, 0) : start].rstrip(WHITESPACE)
        if before.endswith(("@", "loc(", "sym_name =")) or _AFTER_A_NAME.match(masked, at):
            spelled = _ESCAPE.sub(lambda m: chr(int(m[1], 16)) if m[1] else " ", text[start:at])
            try:
                spelled.encode("latin-1").decode()
            except UnicodeDecodeError:
                raise Malformed("this name is not UTF-8", start) from None
