"""Finding structure in MLIR text without parsing it.

Searches run on the text's *mask*, which has the same offsets but no comments and nothing inside
its strings, so that neither can be taken for syntax.
"""

import re

_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|//[^\r\n]*+')
_PAIRS = {
    "(": re.compile(r"[()]"),
    "[": re.compile(r"[][]"),
    "{": re.compile(r"[{}]"),
    # Neither an arrow nor the comparison of an integer set is a bracket.
    "<": re.compile(r"<(?!=)|>(?<!->)(?!=)"),
}
_COMMA_OR_OPENING = re.compile(r"[,(\[{]|<(?!=)")
_SPACE = re.compile(r"\s*+", re.ASCII)
WHITESPACE = " \t\r\n"


class Malformed(Exception):
    """Text that does not follow the syntax, at an offset."""

    def __init__(self, message: str, offset: int) -> None:
        super().__init__(message, offset)
        self.message = message
        self.offset = offset


def mask(text: str) -> str:
    return _STRING_OR_COMMENT.sub(_blank, text)


def without_comments(text: str) -> str:
    return _STRING_OR_COMMENT.sub(lambda m: _blank(m) if m[0][0] == "/" else m[0], text)


def _blank(match: re.Match[str]) -> str:
    start, end = match.span()
    if match.string[start] == "/":
        return " " * (end - start)
    return '"' + "_" * (end - start - 2) + '"' * (end - start > 1)


def closing(masked: str, opening: int) -> int:
    """Where the bracket at `opening` is closed."""
    bracket, depth, at = masked[opening], 1, opening + 1
    search = _PAIRS[bracket].search
    while match := search(masked, at):
        depth += 1 if match[0] == bracket else -1
        if depth == 0:
            return match.start()
        at = match.end()
    raise Malformed(f"this '{bracket}' is never closed", opening)


def split_list(text: str) -> list[str]:
    """The items between the outermost commas, without the space and comments around them."""
    masked, items, start, at = mask(text), [], 0, 0
    while match := _COMMA_OR_OPENING.search(masked, at):
        if match[0] == ",":
            items.append(_trimmed(text, masked, start, match.start()))
            start = at = match.end()
        else:
            at = closing(masked, match.start()) + 1
    items.append(_trimmed(text, masked, start, len(text)))
    return [] if items == [""] else items


def _trimmed(text: str, masked: str, start: int, end: int) -> str:
    end = start + len(masked[start:end].rstrip(WHITESPACE))
    return text[end - len(masked[start:end].lstrip(WHITESPACE)) : end]


class Cursor:
    """A place in a text. Patterns are matched on the mask, and skip their own leading space."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.masked = mask(text)
        self.at = 0
        self._lists: dict[str, list[str]] = {}

    def accept(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.masked, self.at):
            self.at = match.end()
        return match

    def expect(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        if match := self.accept(pattern):
            return match
        raise self.complaint(f"expected {what}")

    def complaint(self, message: str) -> Malformed:
        """Make an error that points at the next token."""
        self.accept(_SPACE)
        return Malformed(message, self.at)

    def until_closed(self, opening: int) -> str:
        """The text up to the end of the bracket at `opening`, which is then stepped over."""
        start, end = self.at, closing(self.masked, opening)
        self.at = end + 1
        return self.text[start:end]

    def items(self, text: str) -> list[str]:
        """Split the text just read as a list. It is cached, since models repeat type lists."""
        if text not in self._lists:
            try:
                self._lists[text] = split_list(text)
            except Malformed as problem:
                offset = self.text.rfind(text, 0, self.at) + problem.offset
                raise Malformed(problem.message, offset) from None
        return self._lists[text]


def token(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\s*+{pattern}", re.ASCII)
