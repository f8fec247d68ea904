"""Command-line arguments that both commands have."""

import argparse
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from rocfuse.support.errors import Error
from rocfuse.tools.npy import read_npy
from rocfuse.types.datatypes import Shape

NUMBER = "[0-9]{1,18}"


class Parser(argparse.ArgumentParser):
    """A bad flag is bad input like any other: one message and exit status 1."""

    def error(self, message: str) -> NoReturn:
        raise Error(message)


def add_repeated_flag(parser: argparse._ActionsContainer, flag: str, form: str, help: str) -> None:
    parser.add_argument(
        flag, action="append", default=[], metavar=form, help=f"{help}; may be repeated"
    )


def parse_named(flag: str, given: Iterable[str], pattern: str, wanted: str) -> dict[str, str]:
    """Split each `NAME=VALUE` of a repeated flag. `wanted` describes `pattern` for an error."""
    values: dict[str, str] = {}
    for text in given:
        name, _, value = text.rpartition("=")
        if not name or not re.fullmatch(pattern, value):
            raise Error(f"{flag} takes {wanted}, not {text!r}")
        if name in values:
            raise Error(f"{flag} is given twice for {name!r}")
        values[name] = value
    return values


def add_shape_flag(parser: argparse._ActionsContainer) -> None:
    add_repeated_flag(parser, "--shape", "NAME=1x128", "fix the open extents of an input")
    ranges = "the least, typical and greatest value of an open extent"
    add_repeated_flag(parser, "--symbol", "NAME=1:128:512", ranges)
    values = "fix an input to a value such as true, 3, [1.0,0.5] or FILE.npy"
    add_repeated_flag(parser, "--value", "NAME=VALUE", values)


def parse_pinned_values(flags: Iterable[str]) -> dict[str, object]:
    """Parse the values of `--value`. The outer brackets of a list may be left out."""
    wanted = "a name and a value, such as use_cache=true, sizes=[1,3] or x=x.npy"

    def value(name: str, text: str) -> object:
        if text.endswith(".npy"):
            return read_npy(Path(text))
        try:
            items = json.loads(f"[{text.lower()}]")
        except (ValueError, RecursionError):
            raise Error(f"--value takes {wanted}, not {f'{name}={text}'!r}") from None
        return items[0] if len(items) == 1 else items

    texts = parse_named("--value", flags, r"\s*\S.*", wanted)
    return {name: value(name, text) for name, text in texts.items()}


def parse_symbols(flags: Iterable[str]) -> dict[str, tuple[int, ...]]:
    wanted = "NAME=LEAST:TYPICAL:MOST, such as seq=1:128:512"
    named = parse_named("--symbol", flags, f"{NUMBER}:{NUMBER}:{NUMBER}", wanted)
    return {name: tuple(map(int, text.split(":"))) for name, text in named.items()}


def parse_shapes(flags: Iterable[str]) -> dict[str, Shape]:
    """Parse the values of `--shape`. `NAME=` is a scalar."""
    wanted = "a name and extents, such as input=1x128"
    named = parse_named("--shape", flags, f"({NUMBER}(x{NUMBER})*)?", wanted)
    return {name: tuple(int(n) for n in text.split("x") if n) for name, text in named.items()}
