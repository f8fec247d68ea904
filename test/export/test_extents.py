"""Expressions in C against Python's unlimited integers."""

import itertools
import subprocess

import pytest
from support.exports import LIBRARIES, SANITIZED, STRICT, needs_gcc
from support.stored_models import RELEASE

import rocfuse
from rocfuse.export.extents import Extents
from rocfuse.export.project import export
from rocfuse.types.extents.atoms import LARGEST, Symbol
from rocfuse.types.extents.text import parse
from rocfuse.types.extents.values import substitute

SYMBOLS = {name: Symbol(name, 0, 1, LARGEST) for name in "ab"} | {"c": Symbol("c", 0, 1, 9)}
POINTS = [*itertools.product((0, 1, 2, 7, 1024, LARGEST), (0, 1, 3, LARGEST), (0, 9))]
EXACT = [
    "-5",
    "3*a - 2*b*c + 7",
    "-a*b + 2147483647",
    "div(a - b, c) + div(-a, 8)",
    "min(a, b - c)*max(c - 4, -b)",
    "log2(a*b - 3)",
    "reciprocal(a, 32) + 1",
    "reciprocal(a, 64)",
    "reciprocal(a*b, 64)",
    "reciprocal(b, c - 2)",
    "18446744073709551615",
    "9223372036854775808",
]
LARGE = ["a*a*b", "min(4*a*b, 5) + c", "-2*a*b - 2*a*a - b*b"]
MAIN = """
#include <inttypes.h>
#include <stdio.h>

int main(void) {
  static int64_t symbols[3], memos[1000];
  const int64_t extents[] = {%s};
  const rocfuse_program program = {.expression = expression};
  rf_values v = {.program = &program, .symbols = symbols, .memos = (struct rf_memo *)memos};
  while (scanf("%%ld %%ld %%ld", symbols, symbols + 1, symbols + 2) == 3) {
    v.epoch++;
    for (size_t i = 0; i < sizeof extents / sizeof *extents; i++) {
      v.has_overflowed = false;
      const int64_t value = rocfuse_extent(&v, extents[i]);
      printf(v.has_overflowed ? "overflow\\n" : "%%" PRIu64 "\\n", (uint64_t)value);
    }
  }
}
"""


@needs_gcc
def test_each_value_is_exact_or_is_known_to_overflow(tmp_path):
    export(rocfuse.load(RELEASE / "gemm-mfma.rocfuse"), tmp_path, "dense")
    extents, texts = Extents(SYMBOLS), EXACT + LARGE
    listed = ", ".join(extents.scalar(parse(text, SYMBOLS)) for text in texts)
    head = '#define RF_SHORT_NAMES\n#include "rocfuse_tables.h"\n'
    (tmp_path / "main.c").write_text(head + extents.function() + MAIN % listed)
    command = ["gcc", *STRICT, *SANITIZED, "main.c", "rocfuse.c", *LIBRARIES]
    subprocess.run(command, cwd=tmp_path, check=True)
    given = " ".join(str(n) for point in POINTS for n in point)
    answers = subprocess.check_output(tmp_path / "a.out", input=given, text=True).split()
    overflowed = set()
    for (point, text), answer in zip(itertools.product(POINTS, texts), answers, strict=True):
        if answer == "overflow":
            assert LARGEST in point
            overflowed.add(text)
        else:
            value = substitute(parse(text, SYMBOLS), dict(zip(SYMBOLS, point)))
            assert -(2**63) <= value < 2**64 and int(answer) == value % 2**64, (text, point)
    assert overflowed == set(LARGE)


@pytest.mark.parametrize("text", ["reciprocal(a, 64) + 1", "9223372036854775808*a"])
def test_what_64_bits_cannot_hold_is_refused(text):
    with pytest.raises(rocfuse.Error, match="cannot export"):
        Extents(SYMBOLS).scalar(parse(text, SYMBOLS))
