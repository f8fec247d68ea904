"""`--verify-roundtrip`: a module must read back as it is, from each form that it is written in."""

import hashlib
import io

from rocfuse import mlir
from rocfuse.dialects.syntax import printer, reader
from rocfuse.mlir import ir
from rocfuse.support.errors import Error


def verify(module: ir.Module) -> None:
    expected = _digest(module)
    for form in ("custom text", "generic text", "bytecode"):
        stream = io.BytesIO()
        if form == "bytecode":
            printer.write_bytecode(module, stream.write)
        else:
            printer.write_module(module, stream.write, generic=form == "generic text")
        try:
            copy = reader.parse(stream.getvalue(), form, mlir.new_context())
        except Error as error:
            raise Error(f"failed to parse the {form} back: {error}") from None
        if _digest(copy) != expected:
            raise Error(f"the module differs after a round trip through {form}")


def _digest(module: ir.Module) -> bytes:
    digest = hashlib.sha256()
    printer.write_module(module, digest.update, generic=True)
    return digest.digest()
