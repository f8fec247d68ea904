"""Reading a module from text or bytecode."""

import codecs

from rocfuse import mlir
from rocfuse.dialects import verifier
from rocfuse.dialects.syntax import limits, to_generic
from rocfuse.dialects.syntax.edits import Edited, Lines
from rocfuse.dialects.syntax.text import Cursor, Malformed
from rocfuse.errors import Error
from rocfuse.mlir import ir

BYTECODE_MAGIC = b"ML\xefR"

_NATIVE_NAME = "-"
"""The file name that the native parser gives to what it reads from memory."""


def parse(source: str | bytes, filename: str, context: ir.Context) -> ir.Module:
    """A verified module, from bytecode or from text in custom, generic or mixed form."""
    data = source.encode(errors="surrogatepass") if isinstance(source, str) else source
    filename = filename.encode(errors="replace").decode()
    if data.startswith(BYTECODE_MAGIC):
        module = _parse_bytecode(data, filename, context)
    else:
        module = _parse_text(data, filename, context)
    verifier.verify_our_ops(module)
    return module


def _parse_bytecode(data: bytes, filename: str, context: ir.Context) -> ir.Module:
    try:
        with mlir.native_errors():
            module = ir.Module.parse(data, context)
    except Error as error:
        raise Error(f"cannot read the bytecode: {error.message}", f"{filename}:0:0") from None
    # The bindings can neither list nor remove properties, so those go through text.
    outline = module.operation.get_asm(
        large_elements_limit=1, large_resource_limit=1, assume_verified=True
    )
    if not to_generic.translate(Cursor(outline)):
        return module
    text = module.operation.get_asm(binary=True, enable_debug_info=True, assume_verified=True)
    return _parse_text(text, filename, context)


def _parse_text(data: bytes, filename: str, context: ir.Context) -> ir.Module:
    data = data.removeprefix(codecs.BOM_UTF8)
    # MLIR counts columns in bytes. With one character to a byte, so do all offsets here.
    text = data.decode("latin-1")
    try:
        _require_utf8(data)
        cursor = Cursor(text)
        limits.check(cursor.masked)
        edited = Edited(text, to_generic.translate(cursor))
    except Malformed as problem:
        line, column = Lines(text).place(problem.offset)
        raise Error(problem.message, f"{filename}:{line}:{column}") from None
    origins = _Origins(edited, filename, context)
    try:
        module = ir.Module.parse(edited.text.encode("latin-1"), context)
    except ir.MLIRError as failure:
        for diagnostic in failure.error_diagnostics:
            raise mlir.error_at(origins.of(diagnostic.location), diagnostic.message) from None
        raise Error("cannot read the text", f"{filename}:1:1") from None
    module.operation.walk(origins.restore)
    return module


def _require_utf8(data: bytes) -> None:
    try:
        data.decode()
    except UnicodeDecodeError as problem:
        message = f"the input is neither MLIR bytecode nor UTF-8 (byte 0x{data[problem.start]:02X})"
        raise Malformed(message, problem.start) from None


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
        if line:  # an implicit module is at 0:0
            line, column = self.original.place(
                self.edited.origin(self.translated.offset(line, column))
            )
        return ir.Location.file(self.filename, line, column, self.context)

    def restore(self, op: ir.Operation) -> ir.WalkResult:
        op.location = self.of(op.location)
        for region in op.regions:
            for block in region.blocks:
                for argument in block.arguments:
                    argument.set_location(self.of(argument.location))
        return ir.WalkResult.ADVANCE
