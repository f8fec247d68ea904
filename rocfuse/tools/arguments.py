"""Command-line arguments that both commands have."""

import argparse
import re
from collections.abc import Iterable
from typing import NoReturn

from rocfuse.datatypes import Shape
from rocfuse.errors import Error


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
        help="fix the extents of an ONNX model's input; may be repeated",
    )


def parse_shapes(flags: Iterable[str]) -> dict[str, Shape]:
    """From the values of `--shape`. `NAME=` is a scalar."""
    shapes: dict[str, Shape] = {}
    for flag in flags:
        name, _, extents = flag.rpartition("=")
        if not name or not re.fullmatch(r"([0-9]{1,18}(x[0-9]{1,18})*)?", extents):
            raise Error(f"--shape takes a name and extents, such as input=1x128, not '{flag}'")
        if name in shapes:
            raise Error(f"--shape is given twice for '{name}'")
        shapes[name] = tuple(int(extent) for extent in extents.split("x") if extent)
    return shapes
