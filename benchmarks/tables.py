"""The options and the output that the benchmarks share."""

import argparse
import json
from collections.abc import Iterable, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

GFX_TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201")


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns of names or groups")
    parser.add_argument("--json", type=Path, help="write the results here")
    return parser


def is_chosen(options: argparse.Namespace, *names: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in options.only for name in names)


def save(options: argparse.Namespace, results: Any) -> None:
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> None:
    """As Markdown. The columns after the first `labels` hold figures."""
    rule = ["---"] * labels + ["---:"] * (len(header) - labels)
    for row in (header, rule, *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def mebibytes(count: float) -> str:
    return f"{count / 2**20:.1f}" if count else "0"
