"""Command-line arguments that both commands have."""

import argparse
import re
from collections.abc import Iterable
from typing import NoReturn

from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Shape


class Parser(argparse.ArgumentParser):
    """A bad flag is bad input like any other: one message and exit status 1."""

    def error(self, message: str) -> NoReturn:
        raise Error(message)


def add_shape_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=1x128",
        help="fix the open extents of an input; may be repeated",
    )
    parser.add_argument(
        "--symbol",
        action="append",
        default=[],
        metavar="NAME=1:128:512",
        help="the least, typical and greatest value of an open extent; may be repeated",
    )


def parse_symbols(flags: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """Parse the values of `--symbol`."""
    symbols: dict[str, tuple[int, ...]] = {}
    for flag in flags:
        name, _, numbers = flag.rpartition("=")
        if not name or not re.fullmatch(r"[0-9]{1,18}(:[0-9]{1,18}){2}", numbers):
            wanted = "NAME=LEAST:TYPICAL:MOST, such as seq=1:128:512"
            raise Error(f"--symbol takes {wanted}, not '{flag}'")
        if name in symbols:
            raise Error(f"--symbol is given twice for '{name}'")
        symbols[name] = tuple(map(int, numbers.split(":")))
    return symbols


def parse_shapes(flags: Iterable[str]) -> dict[str, Shape]:
    """Parse the values of `--shape`. `NAME=` is a scalar."""
    shapes: dict[str, Shape] = {}
    for flag in flags:
        name, _, extents = flag.rpartition("=")
        if not name or not re.fullmatch(r"([0-9]{1,18}(x[0-9]{1,18})*)?", extents):
            raise Error(f"--shape takes a name and extents, such as input=1x128, not '{flag}'")
        if name in shapes:
            raise Error(f"--shape is given twice for '{name}'")
        shapes[name] = tuple(int(extent) for extent in extents.split("x") if extent)
    return shapes
