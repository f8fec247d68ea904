"""From pass flags and `--pass-pipeline` to a list of stages, ours and upstream's mixed."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rocfuse.mlir import ir
from rocfuse.passes.infra import registry
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import architecture
from rocfuse.tools import upstream

_ELEMENT = re.compile(r"([^\s(){},]+)\s*(?:\{(.*)\}|\((.*)\))?", re.DOTALL)
_QUOTED_OR_MARK = re.compile(r"""'[^']*'|"[^"]*"|[(){},]|\s""")
_MODULE_ANCHORS = ("builtin.module", "any")
_MOST_NESTING = 32


@dataclass(frozen=True)
class Stage:
    name: str
    run: Callable[[ir.Module], None]
    takes_arch: bool = False
    """Whether `--arch` reaches it: it has that option, and does not set it."""


def from_flag(name: str, options: str, arch: str | None) -> Stage:
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise Error(f"unknown option '--{name}'")
    if stage := _ours(name, options, arch):
        return stage
    if not upstream.exists(name):
        raise Error(f"unknown option or pass '--{name}'; see --help")
    element = upstream.nested(f"{name}{{{options}}}" if options else name)
    return Stage(name, partial(upstream.run, element))


def from_pipeline(text: str, arch: str | None) -> list[Stage]:
    """`builtin.module(...)` around the whole may be left out."""
    elements = _split(text, ",")
    if len(elements) == 1:
        name, _, inner = _parse_element(elements[0])
        if name in _MODULE_ANCHORS and inner is not None:
            elements = _split(inner, ",")
    return [_from_element(element, arch) for element in elements]


def _from_element(element: str, arch: str | None) -> Stage:
    name, options, inner = _parse_element(element)
    if inner is None and (stage := _ours(name, options or "", arch)):
        return stage
    pending = [element]
    while pending:
        nested_name, _, nested = _parse_element(pending.pop())
        if nested is not None:
            pending += _split(nested, ",")
        elif registry.find(nested_name):
            raise Error(f"pass '{nested_name}' runs on the whole module, not inside '{name}(...)'")
        elif not upstream.exists(nested_name):
            raise Error(f"unknown pass '{nested_name}' in the pipeline")
    upstream.check(element)
    return Stage(name if inner is None else element, partial(upstream.run, element))


def _ours(name: str, options: str, arch: str | None) -> Stage | None:
    kind = registry.find(name)
    if kind is None:
        return None
    values = {"arch": arch} if arch is not None and "arch" in registry.options_of(kind) else {}
    given = {}
    for option in _split(options, " "):
        key, _, value = option.partition("=")
        is_quoted = len(value) > 1 and value[0] + value[-1] in ("''", '""', "{}")
        given[key] = value[1:-1] if is_quoted else value
    takes_arch = "arch" in values and "arch" not in given
    values |= given
    if "arch" in values:
        architecture(values["arch"])
    return Stage(name, registry.create(kind, values).run, takes_arch)


def _parse_element(element: str) -> tuple[str, str | None, str | None]:
    """Split `name{options}` or `name(pipeline)` into its name, options and pipeline."""
    match = _ELEMENT.fullmatch(element)
    if match is None:
        raise Error(f"cannot read '{element}' in the pass pipeline")
    return match[1], match[2], match[3]


def _split(text: str, separator: str) -> list[str]:
    """Split at commas or at white space, outside brackets and quotes."""
    items, start, closers = [], 0, []
    for match in _QUOTED_OR_MARK.finditer(text):
        mark = " " if match[0].isspace() else match[0]
        if mark in ("(", "{"):
            closers.append(")" if mark == "(" else "}")
            if len(closers) > _MOST_NESTING:
                raise Error(f"the pass pipeline nests deeper than {_MOST_NESTING} levels")
        elif mark in (")", "}"):
            if not closers or closers.pop() != mark:
                raise Error(f"unbalanced '{mark}' in '{text}'")
        elif mark == separator and not closers:
            items.append(text[start : match.start()])
            start = match.end()
    if closers:
        raise Error(f"missing '{closers[-1]}' in '{text}'")
    return [item.strip() for item in (*items, text[start:]) if item.strip()]
