"""From pass flags and `--pass-pipeline` to a list of stages, ours and upstream's mixed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from rocfuse.mlir import ir
from rocfuse.passes.infra import registry
from rocfuse.passes.infra.base import Pass
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import architecture
from rocfuse.tools import upstream

_NAME = re.compile(r"[\w.-]+", re.ASCII)
_ELEMENT = re.compile(r"([^\s(){},]+)\s*(?:\{(.*)\}|\((.*)\))?", re.DOTALL)
_QUOTED_OR_MARK = re.compile(r"""'[^']*'|"[^"]*"|[(){},]|\s""")
_MODULE_ANCHORS = ("builtin.module", "any")
_MOST_NESTING = 32


@dataclass(frozen=True)
class Stage:
    """One pass. Nested passes take turns too: each runs on all its ops before the next starts."""

    name: str
    options: str = ""
    anchors: tuple[str, ...] = ()
    """The ops that it is nested in, below the module."""
    own: Pass | None = None
    """This is None for a pass of MLIR's."""
    takes_arch: bool = False
    """Whether `--arch` reaches it: it has that option, and does not set it."""

    @property
    def label(self) -> str:
        return self._nested(self.name)

    @property
    def element(self) -> str:
        """As a part of a pipeline."""
        return self._nested(self._call)

    @cached_property
    def description(self) -> tuple[str, str]:
        """The name of its class, and its own name with its options."""
        if self.own is None:
            return upstream.describe(self.element)
        return type(self.own).__qualname__, self._call

    def run(self, module: ir.Module, verifies: bool = True) -> None:
        """`verifies` is for MLIR's pass manager, which checks only the ops that it knows."""
        if self.own is None:
            upstream.run(self.element, module, verifies)
        else:
            self.own.run(module)

    @property
    def _call(self) -> str:
        return f"{self.name}{{{self.options}}}" if self.options else self.name

    def _nested(self, text: str) -> str:
        return "".join(f"{anchor}(" for anchor in self.anchors) + text + ")" * len(self.anchors)


def is_pass(name: str) -> bool:
    return bool(re.fullmatch(_NAME, name) and (registry.find(name) or upstream.exists(name)))


def from_flag(name: str, options: str, arch: str | None) -> Stage:
    if not re.fullmatch(_NAME, name):
        raise Error(f"unknown option '--{name}'")
    if stage := _ours(name, options, arch):
        return stage
    if not upstream.exists(name):
        raise Error(f"unknown option or pass '--{name}'; see --help")
    stage = Stage(name, options, upstream.anchors_of(Stage(name, options).element))
    upstream.check(stage.element)
    return stage


def from_pipeline(text: str, arch: str | None) -> list[Stage]:
    """`builtin.module(...)` around the whole may be left out."""
    elements = _split(text, ",")
    if len(elements) == 1:
        name, _, inner = _parse_element(elements[0])
        if name in _MODULE_ANCHORS and inner is not None:
            elements = _split(inner, ",")
    return [stage for element in elements for stage in _from_element(element, (), arch)]


def to_text(stages: Sequence[Stage]) -> str:
    return f"builtin.module({', '.join(stage.element for stage in stages)})"


def _from_element(element: str, anchors: tuple[str, ...], arch: str | None) -> Iterator[Stage]:
    name, options, inner = _parse_element(element)
    if inner is not None:
        for nested in _split(inner, ","):
            yield from _from_element(nested, (*anchors, name), arch)
    elif stage := _ours(name, options or "", arch):
        # A pass that chooses its functions does the same wherever it stands.
        if anchors and not (anchors == ("func.func",) and hasattr(stage.own, "functions")):
            raise Error(f"pass '{name}' runs on the whole module, not inside '{anchors[0]}(...)'")
        yield replace(stage, anchors=anchors)
    elif upstream.exists(name):
        stage = Stage(name, options or "", anchors)
        upstream.check(stage.element)
        yield stage
    else:
        raise Error(f"unknown pass '{name}' in the pipeline")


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
    options = f"{options} arch={arch}".strip() if takes_arch else options
    return Stage(name, options, (), registry.create(kind, values), takes_arch)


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
