"""The text of a plan file. docs/guide/fusion-plans.md describes it for those who edit one."""

import json
import os
import re
import reprlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocfuse.explain.records import SourceGraph, SourceOp
from rocfuse.support import files
from rocfuse.support.errors import Error

FORMAT = "rocfuse-plan"
VERSION = 1
MAX_BYTES = 64 << 20

_ORIGINS = ("compiler", "source")
_KEYS = ("format", "version", "fingerprint", *_ORIGINS, "help", "force", "forbid", "groups")
_HELP = (
    "Each group is one kernel. Move lines between groups; keep each line whole.",
    "A group computes an op in (parentheses) for its own use, and never stores it.",
    "force and forbid take [producer, consumer] pairs, which join two groups or split one.",
)
_STRING_OR_TRAILING_COMMA = re.compile(r'("(?:[^"\\]|\\.)*+"?)|,(?=\s*+[\]}])')


@dataclass(frozen=True)
class Description:
    """The rest of an op's line, after the id. It identifies the op if a release changes the id."""

    name: str
    type: str
    place: str


@dataclass(frozen=True)
class PlanEntry:
    id: str
    is_private: bool
    description: Description | None = None


@dataclass(frozen=True)
class PlanText:
    """A file of the right shape, whose ids have yet to be looked up."""

    fingerprint: str
    groups: list[list[PlanEntry]]
    force: list[tuple[str, str]]
    forbid: list[tuple[str, str]]
    compiler: str | None
    source: str | None


def write(path: str | os.PathLike[str], graph: SourceGraph) -> None:
    with files.replacing(path, "plan") as stream:
        stream.write(_text(graph).encode())


def _text(graph: SourceGraph) -> str:
    """Write one op on each line, without escaping names that are not ASCII."""
    ops = {op.id: op for op in graph.ops}
    header = {"format": FORMAT, "version": VERSION, "fingerprint": graph.fingerprint}
    header |= {key: digest for key in _ORIGINS if (digest := getattr(graph, key))}
    header |= {"help": _HELP, "force": [], "forbid": []}
    groups = []
    for group in graph.groups:
        private = set(group.private)
        lines = ",\n      ".join(_line(ops[id], id in private) for id in group.ops)
        groups.append(f"\n    [\n      {lines}\n    ]")
    opening = json.dumps(header, indent=2).removesuffix("\n}")
    return f'{opening},\n  "groups": [{",".join(groups)}\n  ]\n}}\n'


def _line(op: SourceOp, is_private: bool) -> str:
    word = f"({op.id})" if is_private else op.id
    line = f"{word:22} {op.name:22} {op.type:20} {op.place or ''}".rstrip()
    return json.dumps(line, ensure_ascii=not line.isprintable())


def read(path: str | os.PathLike[str]) -> PlanText:
    files.protect(path, "plan")
    try:
        with Path(path).open("rb") as stream:
            contents = stream.read(MAX_BYTES + 1)
        if len(contents) > MAX_BYTES:
            raise Error(f"a plan can have at most {MAX_BYTES >> 20} MiB")
        # Moving lines about leaves a comma after the last of a list.
        text = _STRING_OR_TRAILING_COMMA.sub(lambda m: m[1] or " ", contents.decode("utf-8-sig"))
        return _plan(json.loads(text, object_pairs_hook=_object))
    except json.JSONDecodeError as problem:
        where = f"{path}:{problem.lineno}:{problem.colno}"
        raise Error(f"the plan is not JSON: {problem.msg}", where) from None
    except Error as problem:
        message = problem.message
    except OSError as problem:
        message = f"cannot read the plan: {problem.strerror}"
    except RecursionError:
        message = "the plan is nested too deeply"
    except ValueError as problem:
        message = f"cannot read the plan: {problem}"
    raise Error(message, str(path))


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise Error(f"the plan has the key {reprlib.repr(key)} twice")
    return dict(pairs)


def _plan(data: Any) -> PlanText:
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise Error("not a plan file; `rocfuse explain --save-plan` writes one")
    version = data.get("version")
    if type(version) is not int or version != VERSION:
        raise Error(f"the plan has version {reprlib.repr(version)}, and only {VERSION} is known")
    for key in sorted(data.keys() - _KEYS):
        raise Error(f"unknown key {reprlib.repr(key)}; a plan has {', '.join(_KEYS)}")
    if not isinstance(data.get("fingerprint"), str):
        raise Error("the plan needs the 'fingerprint' that it was saved with")
    groups = [_entries(group, "a group") for group in _list(data.get("groups"), "'groups'")]
    for key in _ORIGINS:
        if not isinstance(data.get(key, ""), str):
            raise Error(f"'{key}' must be the text that the plan was saved with")
    force, forbid = _pairs(data, "force"), _pairs(data, "forbid")
    return PlanText(data["fingerprint"], groups, force, forbid, *map(data.get, _ORIGINS))


def _pairs(data: dict[str, Any], key: str) -> list[tuple[str, str]]:
    pairs = []
    for pair in _list(data.get(key, []), f"'{key}'"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise Error(f"'{key}' takes [producer, consumer] pairs, not {reprlib.repr(pair)}")
        producer, consumer = _entries(pair, f"a pair of '{key}'")
        pairs.append((producer.id, consumer.id))
    return pairs


def _entries(data: object, what: str) -> list[PlanEntry]:
    entries = []
    for line in _list(data, what):
        if not isinstance(line, str) or not line.strip():
            raise Error(f"{what} holds strings that start with an op, not {reprlib.repr(line)}")
        word = line.split(maxsplit=1)[0]
        is_private = word.startswith("(") and word.endswith(")")
        entries.append(
            PlanEntry(word[1:-1] if is_private else word, is_private, _description(line))
        )
    return entries


def _description(line: str) -> Description | None:
    """A type has spaces only after a comma, and inside the parentheses of a symbolic extent."""
    words = line.split(maxsplit=2)
    if len(words) < 3:
        return None
    rest, depth, end = words[2], 0, len(words[2])
    for mark in re.finditer(r"[()]|(?<!,)\s", rest):
        depth += {"(": 1, ")": -1}.get(mark[0], 0)
        if depth <= 0 and mark[0].isspace():
            end = mark.start()
            break
    return Description(words[1], rest[:end], rest[end:].strip())


def _list(data: object, what: str) -> list[Any]:
    if not isinstance(data, list):
        raise Error(f"{what} must be a list, not {reprlib.repr(data)}")
    return data
