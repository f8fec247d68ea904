"""`hip` ops, and clauses of them, that are newer than rocfuse. They pass through as they came.

Only the op's definition says what its generic form is, so one that came in custom syntax has to be
printed in it again. An attribute remembers how, as in `rocfuse.syntax = "ins=2 bias=1 outs=1 ->"`.
"""

import re
from functools import lru_cache

from rocfuse.dialects.syntax.directives import (
    HEAD,
    INS,
    OUTS,
    Dictionary,
    Group,
    Head,
    Parts,
    Results,
)
from rocfuse.dialects.syntax.form import Form, Slot
from rocfuse.dialects.syntax.forms import FORMS
from rocfuse.dialects.syntax.text import Cursor, token
from rocfuse.dialects.table import CONTEXT_TYPE
from rocfuse.dialects.unknown_attributes import SPELLING
from rocfuse.mlir import ir

_NAME = re.compile(r"hip\.[\w$.]+", re.ASCII)
"""Damaged bytecode can hold names that could not be read back as text."""
_KEYWORD = token(r"([A-Za-z_]\w*+)\s*+\(")
_LATE_CLAUSE = token(r"\w++\s*+\(\s*+%")
_ARROW = token("->")
_SPELLING = re.compile(rf"{INS}=\d{{1,9}}(?: \w+=\d{{1,9}})* {OUTS}=\d{{1,9}} (?::|->)", re.ASCII)


def is_unknown(name: str) -> bool:
    return name not in FORMS and _NAME.fullmatch(name) is not None


def is_opaque(op: ir.Operation) -> bool:
    return is_unknown(op.name) or (op.name.startswith("hip.") and SPELLING in op.attributes)


def could_gain_clauses(form: Form) -> bool:
    return form.name.startswith("hip.") and {INS, OUTS} <= form.groups.keys() and not form.named


def clauses_of(op: ir.Operation) -> list[str]:
    """The keywords between `ins` and `outs`, if the op's spelling was recorded."""
    spelling = str(op.attributes[SPELLING]) if SPELLING in op.attributes else ""
    return re.findall(r"(\w+)=", spelling)[1:-1]


def read(name: str, cursor: Cursor, parts: Parts) -> Form:
    """Read `(%ctx) ins(...) clause(...) outs(...) {attributes} : types`, or raise Malformed."""
    Head().read(cursor, parts)
    keywords = [INS]
    Group(INS).read(cursor, parts)
    while OUTS not in keywords:
        found = _KEYWORD.match(cursor.masked, cursor.at)
        keywords.append(found[1] if found and found[1] not in keywords else OUTS)
        Group(keywords[-1]).read(cursor, parts)
    if _LATE_CLAUSE.match(cursor.masked, cursor.at):
        raise cursor.complaint(f"expected '{OUTS}(...)' to be the last clause")
    Dictionary().read(cursor, parts)
    separator = "->" if _ARROW.match(cursor.masked, cursor.at) else ":"
    Results(separator).read(cursor, parts)
    counts = (f"{keyword}={len(parts.values.get(keyword, ()))}" for keyword in keywords)
    spelling = " ".join((*counts, separator))
    parts.named[SPELLING] = f'"{spelling}"'
    form = form_of(name, spelling)
    assert form is not None
    return form


@lru_cache(maxsize=1024)
def form_of(name: str, spelling: str) -> Form | None:
    """Return None if `spelling` is not one that `read` writes."""
    if not name.startswith("hip.") or not _SPELLING.fullmatch(spelling):
        return None
    *groups, separator = spelling.split()
    counts = {keyword: int(count) for keyword, count in (group.split("=") for group in groups)}
    if len(counts) != len(groups):
        return None
    slots = (Slot(keyword, count, count) for keyword, count in counts.items())
    directives = (Head(), *map(Group, counts), Dictionary(), Results(separator))
    return Form(name, (Slot(HEAD, type=CONTEXT_TYPE), *slots), directives)
