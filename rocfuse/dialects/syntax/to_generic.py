"""Custom syntax to generic form, with properties moved into the attribute dictionary."""

import re
from collections.abc import Iterator
from contextlib import suppress

from rocfuse.dialects.syntax import unknown
from rocfuse.dialects.syntax.directives import BODY, VALUES, Dictionary, Parts
from rocfuse.dialects.syntax.edits import Edit
from rocfuse.dialects.syntax.form import Form, Sizes
from rocfuse.dialects.syntax.forms import FORMS, PREFIXES, unknown_op
from rocfuse.dialects.syntax.text import Cursor, Malformed, token
from rocfuse.dialects.table import SEGMENTS
from rocfuse.support.errors import Error

_CANDIDATE = re.compile(
    # A name of ours that is not part of another name, nor the key of an attribute or a resource.
    r'(?P<custom>(?:hip|rocfuse)\.[\w$.]*+)(?!\s*+(?:[=,>]|:\s*+"))'
    rf'|(?P<generic>"_*+")\s*+\(\s*+(?:{VALUES}\s*+)?\)\s*+(?=<\s*+\{{)'
    # Another dialect's type or attribute may hold any text.
    r"|[#!][\w$.-]++<",
    re.ASCII,
)
_NAME_CHARACTER = re.compile(r"[\w$.%@#!^-]")
_ANGLE, _END_OF_BRACE, _END_OF_ANGLE, _REGIONS = (token(re.escape(mark)) for mark in "<}>(")


def translate(cursor: Cursor) -> list[Edit]:
    """Return the edits that give the generic form, or raise Malformed."""
    return list(_ToGeneric(cursor).edits())


class _ToGeneric:
    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.layouts: dict[tuple[object, ...], _Layout] = {}
        self.bodies_close = True

    def edits(self) -> Iterator[Edit]:
        cursor, at = self.cursor, 0
        tails: list[Edit] = []  # of the ops whose regions the search is in, innermost last
        while match := _CANDIDATE.search(cursor.masked, at):
            start = match.start()
            if tails and start >= tails[-1].start:
                at = tails.pop().end
                continue
            cursor.at = match.end()
            if match.lastgroup == "custom":
                edits = self._custom(match[0], start)
            elif match.lastgroup == "generic":
                is_ours = cursor.text.startswith(PREFIXES, start + 1)
                edits = self._without_properties() if is_ours else []
            else:
                edits = []
                self._skip_body()
            if edits and tails and edits[-1].end > tails[-1].start:
                raise Malformed("this op runs past the end of its region", start)
            at = edits[0].end if edits else cursor.at
            tails += edits[1:]
            yield from edits

    def _skip_body(self) -> None:
        """Skip a region. After an unclosed one, which MLIR reports, stop searching for ends."""
        try:
            if self.bodies_close:
                self.cursor.until_closed(self.cursor.at - 1)
        except Malformed:
            self.bodies_close = False

    def _custom(self, name: str, start: int) -> list[Edit]:
        """Return one edit, or for an op with a region, one on either side of the region."""
        cursor = self.cursor
        if start and _NAME_CHARACTER.match(cursor.masked, start - 1):
            return []
        if name != "hip.yield" and _END_OF_BRACE.match(cursor.masked, cursor.at):
            return []  # a unit attribute
        form = FORMS.get(name)
        if form is None:
            return [self._unknown(name, start)]
        parts = Parts()
        try:
            for directive in form.directives:
                directive.read(cursor, parts)
            text = self._layout(form, parts).generic(parts)
        except Malformed as problem:
            if edit := self._with_new_clause(form, start):
                return [edit]
            raise Malformed(f"custom op '{name}' {problem.message}", problem.offset) from None
        except Error as error:
            raise Malformed(f"'{name}' op {error.message}", start) from None
        if parts.region is None:
            return [Edit(start, cursor.at, text)]
        before, _, after = text.partition(BODY)
        return [Edit(start, parts.region[0], before), Edit(parts.region[1], cursor.at, after)]

    def _unknown(self, name: str, start: int) -> Edit:
        if not unknown.is_unknown(name):
            raise Malformed(unknown_op(name), start)
        parts = Parts()
        try:
            form = unknown.read(name, self.cursor, parts)
            return Edit(start, self.cursor.at, self._layout(form, parts).generic(parts))
        except (Malformed, Error) as problem:
            rule = "such an op passes only in generic form or as 'name(%ctx) ins(...) outs(...)'"
            complaint = f"{unknown_op(name)} ({rule}: {problem.message})"
            raise Malformed(complaint, start) from None

    def _with_new_clause(self, known: Form, start: int) -> Edit | None:
        """Read an op that a later revision has given more clauses as an unknown one."""
        if not unknown.could_gain_clauses(known):
            return None
        self.cursor.at, parts = start + len(known.name), Parts()
        with suppress(Malformed, Error):
            form = unknown.read(known.name, self.cursor, parts)
            if form.groups.keys() - known.groups.keys():
                return Edit(start, self.cursor.at, self._layout(form, parts).generic(parts))
        return None

    def _layout(self, form: Form, parts: Parts) -> "_Layout":
        key = (form, len(parts.results), *parts.values, *map(len, parts.values.values()))
        if key not in self.layouts:
            counts = {group: len(values) for group, values in parts.values.items()}
            self.layouts[key] = _Layout(form, form.sizes_of_custom(counts, len(parts.results)))
        return self.layouts[key]

    def _without_properties(self) -> list[Edit]:
        """`<{a}> (regions) {b}` becomes `(regions) {a, b}`."""
        cursor, start = self.cursor, self.cursor.at
        cursor.expect(_ANGLE, "'<'")
        entries = self._dictionary()
        end = cursor.expect(_END_OF_ANGLE, "'>' to end the properties").end()
        edits = []
        if cursor.accept(_REGIONS):
            cursor.until_closed(cursor.at - 1)
            edits, start = [Edit(start, end, "")], cursor.at
        entries = entries + self._dictionary()
        return [*edits, Edit(start, cursor.at, f" {{{', '.join(entries)}}}")]

    def _dictionary(self) -> list[str]:
        parts = Parts()
        Dictionary().read(self.cursor, parts)
        return parts.dictionary


class _Layout:
    """Where the operands of a custom op go in the generic one."""

    def __init__(self, form: Form, sizes: Sizes) -> None:
        self.form = form
        self.segments = f"{SEGMENTS} = array<i32: {', '.join(map(str, sizes))}>"
        taken = dict.fromkeys(form.groups, 0)
        self.operands: list[tuple[str, int, str | None]] = []
        for slot in form.slot_of_each(sizes):
            self.operands.append((slot.group, taken[slot.group], slot.type))
            taken[slot.group] += 1

    def generic(self, parts: Parts) -> str:
        values = [parts.values[group][n] for group, n, _ in self.operands]
        types = [implied or parts.types[group][n] for group, n, implied in self.operands]
        entries = parts.dictionary
        if parts.named:
            entries = [f"{name} = {value}" for name, value in parts.named.items()] + entries
        if self.form.segments and not any(entry.startswith(SEGMENTS) for entry in entries):
            entries = [self.segments, *entries]
        region = "" if parts.region is None else f" ({{{BODY}}})"
        dictionary = f" {{{', '.join(entries)}}}" if entries else ""
        signature = f"({', '.join(types)}) -> ({', '.join(parts.results)})"
        return f'"{self.form.name}"({", ".join(values)}){region}{dictionary} : {signature}'
