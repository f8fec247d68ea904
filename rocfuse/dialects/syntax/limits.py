"""Refusing text that would crash MLIR, whose parser and printer recurse, or its bindings."""

import re

import numpy as np

from rocfuse.datatypes import Array
from rocfuse.dialects.syntax.text import WHITESPACE, Cursor, Malformed, token

MOST_NESTING = 256
"""Of brackets, counting those that aliases stand for."""
MOST_OPERATORS = 1024
"""In one affine expression."""
MOST_EXPANSIONS = 2**24
"""Of aliases, within one alias."""

_STEPS = bytes(1 if chr(n) in "([{<" else 255 if chr(n) in ")]}>" else 0 for n in range(256))
_OPERATORS = bytes(1 if chr(n) in "+-*" else 2 if chr(n) in ",:=" else 0 for n in range(256))
_WORD_OPERATOR = re.compile(r"(?:mod|div)(?!\w)")
_ALIAS = re.compile(r"[#!][\w$-]++")
_ALIAS_DEFINITION = re.compile(r"([#!][\w$-]++)\s*+=\s*+(loc\b)?")
_HIGH_ESCAPE = re.compile(r"\\[89a-fA-F][0-9a-fA-F]")
_ESCAPE = re.compile(r"\\([0-9a-fA-F]{2})|\\.")
_AFTER_A_NAME = token(r"(?:[(=]|:\s*+\d)")


def check(cursor: Cursor) -> None:
    """Raises Malformed."""
    masked = cursor.masked
    offsets, depths = _brackets(masked)
    too_deep = offsets[depths > MOST_NESTING]
    if too_deep.size:
        raise _nesting_complaint(int(too_deep[0]))
    _check_aliases(masked, offsets, depths)
    _check_expressions(masked)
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
    """A definition is taken to reach to the next one, which can only overstate it."""
    definitions = list(_ALIAS_DEFINITION.finditer(masked))
    if not definitions:
        return
    starts = [definition.start() for definition in definitions]
    own_depths = np.maximum.reduceat(np.append(depths, 0), np.searchsorted(offsets, starts))
    known: dict[str, tuple[int, int]] = {}
    for definition, end, own in zip(definitions, [*starts[1:], len(masked)], own_depths.tolist()):
        used = [known[a] for a in _ALIAS.findall(masked, definition.end(), end) if a in known]
        depth = own + max((depth for depth, _ in used), default=0)
        # Locations are printed with their aliases, so they never expand.
        expansions = 0 if definition[2] else 1 + sum(count for _, count in used)
        if used and depth > MOST_NESTING:
            raise _nesting_complaint(definition.start())
        if expansions > MOST_EXPANSIONS:
            message = f"this expands to more than the limit of {MOST_EXPANSIONS} aliases"
            raise Malformed(message, definition.start())
        known[definition[1]] = (depth, expansions)


def _check_expressions(masked: str) -> None:
    offsets, codes = _marks(_WORD_OPERATOR.sub("  +", masked), _OPERATORS)
    first = codes.tobytes().find(b"\1" * (MOST_OPERATORS + 1))
    if first >= 0:
        message = f"an expression has more than the limit of {MOST_OPERATORS} operators"
        raise Malformed(message, int(offsets[first]))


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
