"""Reading a module from text or bytecode."""

import codecs
import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from rocfuse import isolation, mlir
from rocfuse.dialects import verifier
from rocfuse.dialects.syntax import limits, to_generic
from rocfuse.dialects.syntax.edits import Edit, Edited, Lines
from rocfuse.dialects.syntax.text import Cursor, Malformed, closing, mask
from rocfuse.errors import Error
from rocfuse.mlir import ir

BYTECODE_MAGIC = b"ML\xefR"

_NATIVE_NAME = "-"
"""The file name that the native parser gives to what it reads from memory."""
_LOCATION = re.compile(r"(=\s*+)?\bloc\s*+\(")


def parse(source: str | bytes, filename: str, context: ir.Context) -> ir.Module:
    """A verified module, from bytecode or from text in custom, generic or mixed form."""
    data = source.encode(errors="surrogatepass") if isinstance(source, str) else source
    filename = filename.encode(errors="replace").decode()
    with mlir.located(ir.Location.file(filename, 0, 0, context)):
        if data.startswith(BYTECODE_MAGIC):
            return _parse_bytecode(data, filename, context)
        text = _as_text(data.removeprefix(codecs.BOM_UTF8), filename)
        try:
            return _parse_text(text, filename, context)
        except Error as error:
            if not re.search(r":\d+:\d+\Z", error.where or ""):
                # The op's `loc(...)` has no line. Without it, the op fails at its own.
                _parse_text(_without_locations(text), filename, context)
            raise


def _as_text(data: bytes, filename: str) -> str:
    """One character for each byte, since MLIR counts columns in bytes."""
    text = data.decode("latin-1")
    try:
        data.decode()
    except UnicodeDecodeError as problem:
        message = f"the input is neither MLIR bytecode nor UTF-8 (byte 0x{data[problem.start]:02X})"
        raise _error_in(text, filename, Malformed(message, problem.start)) from None
    return text


def _error_in(text: str, filename: str, problem: Malformed) -> Error:
    line, column = Lines(text).place(problem.offset)
    return Error(problem.message, f"{filename}:{line}:{column}")


def _translate(text: str, filename: str) -> list[Edit]:
    cursor = Cursor(text)
    try:
        limits.check(cursor)
        return to_generic.translate(cursor)
    except Malformed as problem:
        raise _error_in(text, filename, problem) from None


def _parse_text(text: str, filename: str, context: ir.Context) -> ir.Module:
    edited = Edited(text, _translate(text, filename))
    origins = _Origins(edited, filename, context)
    generic = edited.text.encode("latin-1")
    if crash := _crash(generic):
        location = origins.of(_end_of_crashing_part(generic, context))
        raise mlir.error_at(location, f"on the text up to this line, {crash}")
    with _requiring_utf8():
        try:
            module = ir.Module.parse(generic, context)
        except ir.MLIRError as failure:
            for diagnostic in failure.error_diagnostics:
                # Unlike an op's, a diagnostic's location is not handed out as its own class.
                location = ir.Location.from_attr(diagnostic.location.attr, context)
                raise mlir.error_at(origins.of(location), diagnostic.message) from None
            raise Error("cannot read the text") from None
        ops = verifier.ops_within(module.operation)
        for op in ops:
            origins.restore(op)
        verifier.verify_ours(ops)
    return module


def _crash(text: bytes) -> str | None:
    """MLIR asserts on some mistakes, such as a negative axis in a reassociation, and so aborts."""
    try:
        isolation.attempt(partial(_parse_and_discard, text))
    except isolation.Crashed as crash:
        return crash.message
    return None


def _parse_and_discard(text: bytes) -> bytes:
    with suppress(ir.MLIRError, RuntimeError):
        ir.Module.parse(text, mlir.new_context())
    return b""


def _end_of_crashing_part(text: bytes, context: ir.Context) -> ir.Location:
    lines = text.rstrip().split(b"\n")

    def crashes(count: int) -> bool:
        return _crash(b"\n".join(lines[:count])) is not None

    line = bisect_left(range(len(lines)), True, key=crashes)
    return ir.Location.file(_NATIVE_NAME, line, 1, context)


def _load(data: bytes, context: ir.Context) -> ir.Module:
    with mlir.native_errors():
        return ir.Module.parse(data, context)


def _outline(data: bytes) -> bytes:
    return _printed(_load(data, mlir.new_context()), large_elements_limit=1, large_resource_limit=1)


def _parse_bytecode(data: bytes, filename: str, context: ir.Context) -> ir.Module:
    try:
        # MLIR trusts its bytecode, and a damaged file can abort it.
        outline = isolation.attempt(partial(_outline, data))
        has_properties = bool(_translate(outline.decode("latin-1"), filename))
        module = _load(data, context)
    except Error as error:
        raise Error(f"cannot read the bytecode: {error.message}") from None
    if has_properties:  # which the bindings can neither list nor remove
        return _parse_text(_printed(module).decode("latin-1"), filename, context)
    with _requiring_utf8():
        verifier.verify_ours(verifier.ops_within(module.operation))
    return module


def _printed(module: ir.Module, **limits: int) -> bytes:
    return bytes(module.operation.get_asm(binary=True, enable_debug_info=True, **limits))


@contextmanager
def _requiring_utf8() -> Iterator[None]:
    try:
        yield
    except RuntimeError as problem:
        if not verifier.is_decoding_failure(problem):
            raise
        raise Error("a name or a string is not UTF-8") from None


def _without_locations(text: str) -> str:
    """Each trailing `loc(...)` is blanked, so that nothing moves."""
    masked, edits, at = mask(text), [], 0
    while match := _LOCATION.search(masked, at):
        try:
            at = closing(masked, match.end() - 1) + 1
        except Malformed:
            break
        if not match[1]:
            edits.append(Edit(match.start(), at, re.sub(r"[^\n]", " ", text[match.start() : at])))
    return Edited(text, edits).text


class _Origins:
    """Turns places in the translated text into places in the user's file."""

    def __init__(self, edited: Edited, filename: str, context: ir.Context) -> None:
        self.edited = edited
        self.filename = filename
        self.context = context
        self.translated = Lines(edited.text)
        self.original = Lines(edited.original)

    def of(self, location: ir.Location) -> ir.Location:
        if not isinstance(location, ir.FileLineColLoc) or location.filename != _NATIVE_NAME:
            return location
        line, column = location.start_line, location.start_col
        if line and column:  # an implicit module is at 0:0
            offset = self.edited.origin(self.translated.offset(line, column))
            line, column = self.original.place(offset)
        return ir.Location.file(self.filename, line, column, self.context)

    def restore(self, op: ir.Operation) -> None:
        op.location = self.of(op.location)
        if not len(op.regions):
            return  # iterating over none is slow
        for region in op.regions:
            for block in region.blocks:
                for argument in block.arguments:
                    argument.set_location(self.of(argument.location))
