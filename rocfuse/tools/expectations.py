"""`--verify-diagnostics`: holding a run to the `expected-error` comments of its input."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rocfuse.support.errors import Error

_COMMENT = re.compile(
    r"expected-(?P<kind>error|warning|remark|note)(?P<regex>-re)? *"
    r"(?:@(?P<where>[+-]\d{1,9}|above|below|unknown))? *\{\{(?P<text>.*)\}\}\s*$"
)


@dataclass(frozen=True)
class _Expectation:
    kind: str
    text: str
    pattern: re.Pattern[str]
    line: int | None
    """The line where the diagnostic should be, or None for no line of this file."""
    written_at: str


class Expectations:
    """Each comment stands for one diagnostic. Only errors have to be expected."""

    def __init__(self, source: str, filename: str) -> None:
        self._unmet = _expectations(source, filename)
        self._place = re.compile(rf"{re.escape(filename)}:(\d+):\d+")

    def meet(self, kind: str, diagnostic: Error) -> bool:
        """Tick off the expectation that a diagnostic meets, if there is one."""
        at = self._place.fullmatch(diagnostic.where or "")
        for expected in self._unmet:
            is_here = (expected.kind, expected.line) == (kind, int(at[1]) if at else None)
            if is_here and expected.pattern.search(diagnostic.message):
                self._unmet.remove(expected)
                return True
        return False

    def complaints(self, errors: Sequence[Error]) -> list[Error]:
        """List the unexpected errors or, failing any, what was expected in vain."""
        for note in (note for error in errors for note in error.notes):
            self.meet("note", note)
        unexpected = [error for error in errors if not self.meet("error", error)]
        return [Error(f"unexpected error: {x.message}", x.where) for x in unexpected] or [
            Error(f'expected {x.kind} "{x.text}" was not produced', x.written_at)
            for x in self._unmet
        ]


def _expectations(source: str, filename: str) -> list[_Expectation]:
    comments = {
        number: match
        for number, line in enumerate(source.split("\n"), 1)
        if "expected-" in line and (match := _COMMENT.search(line))
    }
    expectations = []
    for number, match in comments.items():
        written_at = f"{filename}:{number}:{match.start() + 1}"
        try:
            pattern = _pattern(match["text"], is_regex=bool(match["regex"]))
        except re.error as problem:
            raise Error(f"invalid regular expression: {problem.msg}", written_at) from None
        line: int | None = None
        if match["where"] in ("above", "below"):
            # These look past other expectations.
            step = -1 if match["where"] == "above" else 1
            line = number
            while line in comments:
                line += step
        elif match["where"] != "unknown":
            line = number + int(match["where"] or 0)
        expectations.append(_Expectation(match["kind"], match["text"], pattern, line, written_at))
    return expectations


def _pattern(text: str, is_regex: bool) -> re.Pattern[str]:
    """With `-re`, each `{{...}}` in the text is a regular expression."""
    pieces = re.split(r"\{\{(.*?)\}\}", text) if is_regex else [text]
    return re.compile("".join(f"({p})" if n % 2 else re.escape(p) for n, p in enumerate(pieces)))
