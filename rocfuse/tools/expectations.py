"""`--verify-diagnostics`: holding a run to the `expected-error` comments of its input."""

import re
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


def check(source: str, filename: str, error: Error | None) -> None:
    """Raise unless `error`, the outcome of the run, is what `source` expects.

    A run stops at its first error, so a chunk can expect only one.
    """
    expectations = _expectations(source, filename)
    if error is not None:
        at = re.fullmatch(rf"{re.escape(filename)}:(\d+):\d+", error.where or "")
        line = int(at[1]) if at else None
        for expected in expectations:
            is_here = expected.kind == "error" and expected.line == line
            if is_here and expected.pattern.search(error.message):
                expectations.remove(expected)
                break
        else:
            raise Error(f"unexpected error: {error.message}", error.where)
    for expected in expectations:
        raise Error(
            f'expected {expected.kind} "{expected.text}" was not produced', expected.written_at
        )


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
