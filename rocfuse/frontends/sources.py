"""Whatever `rocfuse.compile` is given, as a module of its own."""

import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rocfuse.dialects.syntax.reader import parse
from rocfuse.errors import Error
from rocfuse.mlir import ir

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Source:
    module: ir.Module
    folder: Path | None
    """Where the files of its constants are."""


def read_source(source: object, context: ir.Context, shapes: Shapes | None) -> Source:
    if isinstance(source, str) and _is_mlir_text(source):
        return Source(parse(source, "<string>", context), None)
    if isinstance(source, str | os.PathLike):
        path = Path(os.fsdecode(source))
        if "\0" in str(path):
            raise Error(f"cannot read the file {str(path)!r}: its name has a null character")
        if path.suffix.lower() == ".onnx":
            return Source(_import_onnx(path, context, shapes), path.parent)
        try:
            contents = path.read_bytes()
        except (OSError, ValueError) as problem:
            reason = getattr(problem, "strerror", None) or problem
            raise Error(f"cannot read the file: {reason}", str(path)) from None
        return Source(parse(contents, str(path), context), path.parent)
    if type(source).__name__ == "ModelProto":
        return Source(_import_onnx(source, context, shapes), None)
    if hasattr(getattr(source, "operation", None), "write_bytecode"):
        # A copy leaves the caller's module as it is, and works for any build of the bindings.
        stream = io.BytesIO()
        source.operation.write_bytecode(stream)  # type: ignore[attr-defined]
        return Source(parse(stream.getvalue(), "<module>", context), None)
    raise Error(
        f"cannot compile a {type(source).__name__}: "
        "give a path, MLIR text, an MLIR module or an onnx.ModelProto"
    )


def _is_mlir_text(source: str) -> bool:
    return "\n" in source or ("{" in source and not os.path.exists(source))  # noqa: PTH110


def _import_onnx(source: object, context: ir.Context, shapes: Shapes | None) -> ir.Module:
    from rocfuse.frontends.onnx.importer import import_model  # onnx is slow to import

    return import_model(source, context, shapes)  # type: ignore[arg-type]
