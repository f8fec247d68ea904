"""Printing IR with the `hip` and `rocfuse` ops in their custom syntax."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rocfuse.dialects.attributes import write_attributes
from rocfuse.dialects.definition import Attribute
from rocfuse.dialects.syntax import unknown
from rocfuse.dialects.syntax.directives import BODY, Inexpressible, Parts
from rocfuse.dialects.syntax.edits import Edit, Edited
from rocfuse.dialects.syntax.form import Form, Sizes
from rocfuse.dialects.syntax.forms import FORMS
from rocfuse.dialects.syntax.text import Cursor, token
from rocfuse.dialects.table import SEGMENTS
from rocfuse.dialects.unknown_attributes import SPELLING
from rocfuse.mlir import ir
from rocfuse.support.errors import Error

# MLIR prints an op on one line, except that each region's contents lie between lines.
_OP = re.compile(
    r'\n( *+)(?:%\S++(?: %\S++)*+ = )?+("((?:hip|rocfuse)\.[\w$.]*+)"\(([^()\n]*+)\))( \(\{)?(.*)'
)
_LOCATION = re.compile(r" loc\(#loc\d*+\)\Z")
_SEGMENTS = re.compile(r"array<i32: ([-\d, ]++)>")
_DICTIONARY, _INPUT_TYPES, _ARROW = token(r"\{"), token(r": \("), token(r"-> (\()?")
_TRAILING_LOCATION = re.compile(r" loc\(|\Z")
_HOLE = "\0"
_RESOURCES = b"\n{-#"


def print_module(
    op: ir.Module | ir.Operation,
    *,
    generic: bool = False,
    debug_info: bool = False,
    large_elements_limit: int | None = None,
    large_resource_limit: int | None = None,
) -> str:
    """The text of a module, or of any other op. Unless something is elided, it parses again."""
    native = op.operation.get_asm(
        binary=True,
        print_generic_op_form=generic,
        enable_debug_info=debug_info,
        large_elements_limit=large_elements_limit,
        large_resource_limit=large_resource_limit,
    )
    return _translated(native, op.operation, generic)


def write_module(
    op: ir.Module | ir.Operation,
    write: Callable[[bytes], object],
    *,
    generic: bool = False,
    debug_info: bool = False,
    local_scope: bool = False,
    **limits: int | None,
) -> None:
    """Like `print_module`, but only one resource is in memory at a time. It ends with a newline."""
    stream = _Stream(lambda text: _translated(text, op.operation, generic), write)
    op.operation.print(
        file=stream,
        binary=True,
        print_generic_op_form=generic,
        enable_debug_info=debug_info,
        use_local_scope=local_scope,
        **limits,
    )
    stream.close()


def write_bytecode(module: ir.Module, write: Callable[[bytes], object]) -> None:
    stream = _Stream(None, write)
    module.operation.write_bytecode(stream)
    stream.close()


def _translated(native: bytes, operation: ir.Operation, generic: bool) -> str:
    text = "\n" + native.decode(errors="replace")
    with operation.context, ir.Location.unknown():
        return Edited(text, _ToCustom(generic).edits(text)).text[1:]


class _Stream:
    """Takes MLIR's printout. The ops are held and translated, and the resources pass through."""

    def __init__(
        self, translate: Callable[[bytes], str] | None, write: Callable[[bytes], object]
    ) -> None:
        self._translate, self._write = translate, write
        self._ops = bytearray()
        self._failure: BaseException | None = None

    def write(self, data: bytes) -> None:
        try:
            if self._failure is not None:
                return
            if self._translate is None:
                self._write(data)
                return
            self._ops += data
            if self._ops.endswith(_RESOURCES):
                self._write(self._translate(bytes(self._ops)).encode())
                self._translate = None
        except BaseException as failure:  # it must not unwind through MLIR's printer
            self._failure = failure

    def close(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self._translate is not None:
            self._write(self._translate(bytes(self._ops)).rstrip("\n").encode() + b"\n")


@dataclass
class _Generic:
    """What follows the operands and any region in MLIR's own printout."""

    attributes: dict[str, str]
    """The whole text of each entry, by name."""
    types: list[str]
    results: list[str]
    signature: str
    location: str

    @staticmethod
    def read(tail: str) -> "_Generic":
        cursor, entries = Cursor(tail), []
        if cursor.accept(_DICTIONARY):
            entries = cursor.items(cursor.until_closed(cursor.at - 1))
        start = cursor.at
        cursor.expect(_INPUT_TYPES, "a signature")
        types = cursor.items(cursor.until_closed(cursor.at - 1))
        if cursor.expect(_ARROW, "a signature")[1]:
            results = cursor.items(cursor.until_closed(cursor.at - 1))
            end = cursor.at
        else:
            end = next(_TRAILING_LOCATION.finditer(cursor.masked, cursor.at)).start()
            results = [tail[cursor.at : end]]
        attributes = {_key(entry): entry for entry in entries}
        return _Generic(attributes, types, results, tail[start:end], tail[end:])

    def value(self, name: str) -> str:
        return self.attributes.get(name, "")[len(name) + len(" = ") :]


def _key(entry: str) -> str:
    return entry if entry.startswith('"') else entry.partition(" = ")[0]


class _ToCustom:
    def __init__(self, generic: bool) -> None:
        self.generic = generic
        self.templates: dict[tuple[str, bool, str], list[str]] = {}
        """Ops that differ only in their operands are translated once. Odd items are holes."""

    def edits(self, text: str) -> Iterator[Edit]:
        for match in _OP.finditer(text):
            indent, _, name, operands, region, tail = match.groups()
            start = match.start(6)
            if region:
                body_end = text.index(f"\n{indent}}}", match.end()) + 1 + len(indent)
                if not text.startswith("})", body_end):
                    continue  # it has a second region
                start = body_end + len("})")
                tail = text[start : (text.find("\n", start) + 1 or len(text) + 1) - 1]
            if not tail.startswith((" {", " : ")):
                continue
            if location := _LOCATION.search(tail, max(len(tail) - 32, 0)):
                tail = tail[: location.start()]
            key = (name, bool(region), tail)
            if key not in self.templates:
                self.templates[key] = self._template(name, bool(region), tail).split(_HOLE)
            pieces, values = self.templates[key].copy(), operands.split(", ")
            pieces[1::2] = [values[int(number)] for number in pieces[1::2]]
            if region:
                before, _, after = "".join(pieces).partition(BODY)
                yield Edit(match.start(2), match.end(5), before)
                yield Edit(body_end, start + len(tail), after)
            else:
                yield Edit(match.start(2), start + len(tail), "".join(pieces))

    def _template(self, name: str, has_region: bool, tail: str) -> str:
        op = _Generic.read(tail)
        values = [f"{_HOLE}{number}{_HOLE}" for number in range(len(op.types))]
        form = unknown.form_of(name, op.value(SPELLING).strip('"')) or FORMS.get(name)
        if form is None:
            return _generic(Form(name, (), ()), op, values, has_region) + op.location
        for key in form.attributes.keys() & op.attributes.keys():
            if op.value(key) == _default_text(form.attributes[key]):
                del op.attributes[key]
        if not self.generic and has_region == form.has_region:
            try:
                return _custom(form, op, values) + op.location
            except Inexpressible:
                pass
        return _generic(form, op, values, has_region) + op.location


def _default_text(attribute: Attribute) -> str | None:
    if attribute.default is None:
        return None
    required = {"value": Attribute(attribute.type)}
    return str(write_attributes(required, {"value": attribute.default})["value"])


def _custom(form: Form, op: _Generic, values: list[str]) -> str:
    sizes = _sizes(form, op)
    parts = Parts({g: [] for g in form.groups}, {g: [] for g in form.groups}, results=op.results)
    for slot, value, value_type in zip(form.slot_of_each(sizes), values, op.types):
        if slot.type not in (None, value_type):
            raise Inexpressible
        parts.values[slot.group].append(value)
        parts.types[slot.group].append(value_type)
    counts = {group: len(members) for group, members in parts.values.items()}
    try:
        reads_back = form.sizes_of_custom(counts, len(op.results)) == sizes
    except Error:
        reads_back = False
    if not reads_back or (op.results and not form.has_results):
        raise Inexpressible
    implied = [SEGMENTS] * form.segments + [SPELLING] * (form is not FORMS.get(form.name))
    for name, entry in op.attributes.items():
        if name in form.named:
            parts.named[name] = op.value(name)
        elif name not in implied:
            parts.dictionary.append(entry)
    return form.name + "".join(directive.write(parts) for directive in form.directives)


def _sizes(form: Form, op: _Generic) -> Sizes:
    sizes = None
    if not form.segments:
        sizes = form.sizes_of_generic(len(op.types), len(op.results))
    elif match := _SEGMENTS.fullmatch(op.value(SEGMENTS)):
        sizes = tuple(map(int, match[1].split(",")))
    if sizes is None or not form.fits(sizes, len(op.types)):
        raise Inexpressible
    return sizes


def _generic(form: Form, op: _Generic, values: list[str], has_region: bool) -> str:
    # A name with a dialect prefix is our addition, which hip-ep would drop from the properties.
    declared = {name for name in form.attributes if "." not in name} | form.named
    declared |= {SEGMENTS} if form.segments else set()
    properties = [entry for name, entry in op.attributes.items() if name in declared]
    others = [entry for name, entry in op.attributes.items() if name not in declared]
    return (
        f'"{form.name}"({", ".join(values)})'
        + (f" <{{{', '.join(properties)}}}>" if properties else "")
        + (f" ({{{BODY}}})" if has_region else "")
        + (f" {{{', '.join(others)}}}" if others else "")
        + op.signature
    )
