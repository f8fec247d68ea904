"""Reading a module from text or bytecode."""

import codecs
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager

from rocfuse import mlir
from rocfuse.dialects import verifier
from rocfuse.dialects.syntax import limits, to_generic, trial
from rocfuse.dialects.syntax.edits import Edit, Edited, Lines
from rocfuse.dialects.syntax.text import Cursor, Malformed, closing, mask, without_comments
from rocfuse.mlir import ir
from rocfuse.storage.model_files import BYTECODE_MAGIC
from rocfuse.support.errors import Error
from rocfuse.types.limits import MOST_BYTECODE_BYTES, MOST_TEXT_BYTES, require_size

_NATIVE_NAME = "-"
"""The file name that the native parser gives to what it reads from memory."""
_STRAY = re.compile(r"[^ -~\t\r\n\0]+")
_LOCATION = re.compile(r"(=\s*+)?\bloc\s*+\(")


def parse(source: str | bytes, filename: str, context: ir.Context) -> ir.Module:
    """A verified module, from bytecode or from text in custom, generic or mixed form."""
    data = source.encode(errors="surrogatepass") if isinstance(source, str) else source
    filename = filename.encode(errors="replace").decode()
    with mlir.located(ir.Location.file(filename, 0, 0, context)):
        if data.startswith(BYTECODE_MAGIC):
            require_size(len(data), MOST_BYTECODE_BYTES, "the bytecode")
            return _parse_bytecode(data, filename, context)
        require_size(len(data), MOST_TEXT_BYTES, "the text")
        text = _as_text(data, filename)
        try:
            return _parse_text(text, filename, context)
        except Error as error:
            _blame_stray_character(text, filename, error)
            if not re.search(r":\d+:\d+\Z", error.where or ""):
                # The op's `loc(...)` has no line. Without it, the op fails at its own.
                _parse_text(_without_locations(text), filename, context)
            raise


def _as_text(data: bytes, filename: str) -> str:
    """Decode one character for each byte, since MLIR counts columns in bytes."""
    if data.isascii():
        return data.decode()
    # Files that were joined have a byte order mark at the start of each.
    data = data.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
    text = data.decode("latin-1")
    try:
        without_comments(text).encode("latin-1").decode()
    except UnicodeDecodeError as problem:
        message = f"the input is neither MLIR bytecode nor UTF-8 (byte 0x{data[problem.start]:02X})"
        message += "; save it as UTF-8"
        raise _error_in(text, filename, Malformed(message, problem.start)) from None
    return text


def _blame_stray_character(text: str, filename: str, error: Error) -> None:
    """Text from a web page or a terminal has characters that cannot be seen in the message."""
    if stray := _STRAY.search(mask(text)):
        character = stray[0].encode("latin-1").decode()[0]
        name = f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip()
        blamed = _error_in(text, filename, Malformed(f"unexpected character {name}", stray.start()))
        if _line_of(blamed) == _line_of(error):
            raise blamed from None


def _line_of(error: Error) -> str:
    return (error.where or "").rpartition(":")[0]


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
    if crash := trial.crash_on(generic):
        location = ir.Location.file(_NATIVE_NAME, trial.crashing_line(generic), 1, context)
        raise mlir.error_at(origins.of(location), f"on the text up to this line, {crash}")
    with _requiring_utf8():
        with mlir.native_errors(origins.of):
            module = ir.Module.parse(generic, context)
        ops = mlir.ops_within(module.operation)
        for op in ops:
            origins.restore(op)
        verifier.verify_ours(ops)
    return module


def _parse_bytecode(data: bytes, filename: str, context: ir.Context) -> ir.Module:
    try:
        has_properties = bool(_translate(trial.outline(data).decode("latin-1"), filename))
        with mlir.native_errors():
            module = ir.Module.parse(data, context)
    except Error as error:
        raise Error(f"cannot read the bytecode: {error.message}") from None
    if has_properties:  # which the bindings can neither list nor remove
        printed = module.operation.get_asm(binary=True, enable_debug_info=True)
        return _parse_text(printed.decode("latin-1"), filename, context)
    with _requiring_utf8():
        verifier.verify_ours(mlir.ops_within(module.operation))
    return module


@contextmanager
def _requiring_utf8() -> Iterator[None]:
    try:
        yield
    except RuntimeError as problem:
        if not verifier.is_decoding_failure(problem):
            raise
        raise Error("a name or a string is not UTF-8") from None


def _without_locations(text: str) -> str:
    """Replace each trailing `loc(...)` by blanks, so that offsets stay the same."""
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
