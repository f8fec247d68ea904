"""Refusing text that would overflow the stack of MLIR's parser or printer, which recurse."""

import re

import numpy as np

from rocfuse.dialects.syntax.text import Malformed

MOST_NESTING = 256

_NOT_BRACKETS = re.compile(r"->|<=|>=")
_STEPS = bytes(1 if chr(n) in "([{<" else 255 if chr(n) in ")]}>" else 0 for n in range(256))


def check(masked: str) -> None:
    _check_brackets(masked)


def _check_brackets(masked: str) -> None:
    brackets = _NOT_BRACKETS.sub("  ", masked).encode("latin-1").translate(_STEPS)
    steps = np.frombuffer(brackets, np.int8)
    offsets = np.flatnonzero(steps)
    depths = np.cumsum(steps[offsets], dtype=np.int64)
    depths -= np.minimum(np.minimum.accumulate(depths), 0)  # a stray closer earns no credit
    too_deep = np.flatnonzero(depths > MOST_NESTING)
    if too_deep.size:
        message = f"nesting is deeper than the limit of {MOST_NESTING} levels"
        raise Malformed(message, int(offsets[too_deep[0]]))
