"""Rewriting a text while remembering where each part of the result came from."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

_CONTEXT = 40
"""How many characters to either side are compared to find a place inside an edit."""


class Edit(NamedTuple):
    start: int
    end: int
    replacement: str


class Lines:
    """Converts between offsets and MLIR's lines and columns, which count from 1."""

    def __init__(self, text: str) -> None:
        self._starts = list(accumulate((len(line) + 1 for line in text.split("\n")), initial=0))

    def offset(self, line: int, column: int) -> int:
        return self._starts[min(line, len(self._starts)) - 1] + column - 1

    def place(self, offset: int) -> tuple[int, int]:
        line = bisect_right(self._starts, offset)
        return line, offset - self._starts[line - 1] + 1


class Edited:
    """`text` is `original` after the edits, which must not overlap."""

    def __init__(self, original: str, edits: Iterable[Edit]) -> None:
        self.original = original
        self._edits = [Edit(0, 0, ""), *sorted(edits)]
        self._starts = []
        """Where each edit's replacement starts in `text`."""
        pieces, copied, growth = [], 0, 0
        for start, end, replacement in self._edits:
            pieces += [original[copied:start], replacement]
            self._starts.append(start + growth)
            growth += len(replacement) - (end - start)
            copied = end
        self.text = "".join(pieces) + original[copied:]

    def origin(self, offset: int) -> int:
        """The offset in `original` that one in `text` stands for."""
        number = bisect_right(self._starts, offset) - 1
        start, end, replacement = self._edits[number]
        inside = offset - self._starts[number]
        if inside >= len(replacement):
            return min(end + inside - len(replacement), len(self.original))
        if inside == 0:
            return start
        return start + _most_alike(self.original[start:end], replacement, inside)


def _common_length(a: str, b: str) -> int:
    return next((n for n, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def _most_alike(old: str, new: str, offset: int) -> int:
    """The place in `old` whose surroundings are most like those of `offset` in `new`.

    An edit only reorders fragments, so a complaint about one finds that fragment again.
    """

    def around(text: str, at: int) -> tuple[str, str]:
        return text[at : at + _CONTEXT], text[max(at - _CONTEXT, 0) : at][::-1]

    def likeness(at: int) -> int:
        after, before = map(_common_length, around(old, at), target)
        is_whole_word = not (old[at + after : at + after + 1].isalnum() and after < _CONTEXT)
        return 4 * after * is_whole_word + before

    target = around(new, offset)
    return max((at for at, mark in enumerate(old) if mark == new[offset]), key=likeness, default=0)
