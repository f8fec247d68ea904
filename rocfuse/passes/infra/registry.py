"""The passes of this package, found by looking, and their options as text."""

import dataclasses
import importlib
import inspect
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import rocfuse.passes
from rocfuse.passes.infra.base import Pass
from rocfuse.support.errors import Error

_BOOLEANS = {"": True, "true": True, "1": True, "false": False, "0": False}


def all_passes() -> dict[str, type[Pass]]:
    """The passes by flag, in alphabetical order."""
    found: dict[str, type[Pass]] = {}
    for name in _modules():
        found |= _passes_in(name)
    return dict(sorted(found.items()))


def find(flag: str) -> type[Pass] | None:
    """Imports only the modules whose source quotes the flag, since some are slow to import."""
    for name, path in _modules().items():
        if f'"{flag}"'.encode() in path.read_bytes() and (found := _passes_in(name).get(flag)):
            return found
    return None


def _modules() -> dict[str, Path]:
    folder = Path(rocfuse.passes.__file__).parent
    return {
        ".".join((rocfuse.passes.__name__, *path.relative_to(folder).with_suffix("").parts)): path
        for path in sorted(folder.rglob("[a-z]*.py"))
    }


def _passes_in(module: str) -> dict[str, type[Pass]]:
    return {
        member.name: member
        for member in vars(importlib.import_module(module)).values()
        if inspect.isclass(member)
        and issubclass(member, Pass)
        and member.__module__ == module
        and not inspect.isabstract(member)
        and member.is_flag
    }


def summary(kind: type[Pass]) -> str:
    return (kind.__doc__ or "").strip().partition("\n")[0]


def options_of(kind: type[Pass]) -> dict[str, dataclasses.Field[Any]]:
    """The options by their command-line spelling, which has dashes for underscores."""
    return {field.name.replace("_", "-"): field for field in dataclasses.fields(kind) if field.init}


def create(kind: type[Pass], options: Mapping[str, str]) -> Pass:
    fields, hints = options_of(kind), typing.get_type_hints(kind)
    values = {}
    for name, text in options.items():
        field = fields.get(name.replace("_", "-"))
        if field is None:
            known = f"its options are {', '.join(fields)}" if fields else "it has none"
            raise Error(f"pass '{kind.name}' has no option '{name}'; {known}")
        try:
            values[field.name] = _convert(text, hints[field.name])
        except Error as error:
            raise Error(f"option '{name}' of pass '{kind.name}' {error.message}") from None
    for name, field in fields.items():
        has_default = (field.default, field.default_factory) != (dataclasses.MISSING,) * 2
        if field.name not in values and not has_default:
            raise Error(f"pass '{kind.name}' needs the option '{name}'")
    return kind(**values)


def _convert(text: str, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return _convert(text, next(choice for choice in arguments if choice is not type(None)))
    if origin in (tuple, list, frozenset):
        return origin(_convert(item.strip(), arguments[0]) for item in text.split(",") if text)
    if origin is typing.Literal:
        choices = {str(choice): choice for choice in arguments}
        if text not in choices:
            raise Error(f"takes one of {', '.join(choices)}, not '{text}'")
        return choices[text]
    if hint is bool:
        if text.lower() not in _BOOLEANS:
            raise Error(f"takes true or false, not '{text}'")
        return _BOOLEANS[text.lower()]
    if hint not in (int, float, str, Path):
        raise Error("cannot be set from the command line")
    try:
        return hint(text)
    except ValueError:
        raise Error(f"takes {'an integer' if hint is int else 'a number'}, not '{text}'") from None
