"""Whatever `rocfuse.compile` is given, as bytes. This needs neither MLIR nor ONNX.

A model is read once. The cache hashes these bytes, the compiler reads the same ones, and the
weights of a Program are views of them.
"""

import hashlib
import io
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rocfuse.storage import model_files
from rocfuse.storage.model_files import Extent
from rocfuse.support import files
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Array


@dataclass(frozen=True, eq=False)
class Model:
    contents: bytes = field(repr=False)
    """MLIR text or bytecode, or an ONNX file."""
    name: str
    """The name to use in messages."""
    is_onnx: bool = False
    path: Path | None = None
    oversized: Any = field(default=None, repr=False)
    """A ModelProto that is too large to serialise is kept here, in place of the contents."""
    edited: bytes = field(default=b"", repr=False)
    """An ONNX model to read instead, made from `load_model`'s. Its weights lie in the contents."""
    module: Any = field(default=None, repr=False)
    """The caller's module, whose bytecode the contents are."""
    extents: dict[Extent, Array] = field(default_factory=dict, repr=False)
    """Everything that has been read from weight files so far."""
    named: set[str] = field(default_factory=set, repr=False)
    """Every file of weights that it names, read or not."""

    @property
    def folder(self) -> Path | None:
        """The folder that holds its weight files."""
        return None if self.path is None else self.path.parent

    @cached_property
    def digest(self) -> str:
        parts = filter(None, (self.contents, self.edited))
        return "".join(hashlib.sha256(part).hexdigest() for part in parts)

    def note_files(self, names: Iterable[str]) -> None:
        """Record the model's weight files, so that no output replaces one."""
        if self.folder is not None:
            for name in names:
                self.named.add(name)
                files.protect(self.folder / name, "weights")

    def afresh(self) -> "Model":
        """The same contents, with no file of weights read yet."""
        return replace(self, extents={})

    def read(self, extent: Extent) -> Array:
        """The model must be a file. An Error's message is a clause, to follow the file's name."""
        assert self.path is not None
        if extent not in self.extents:
            # A download cache links both an ONNX model and its data to files in a second folder.
            linked = [Path(os.path.realpath(self.path)).parent] if self.is_onnx else []
            self.extents[extent] = model_files.read_extent(extent, [self.path.parent, *linked])
        return self.extents[extent]


def open_model(source: object) -> Model:
    if isinstance(source, Model):
        return source
    if isinstance(source, str) and _is_mlir_text(source):
        return Model(source.encode(errors="surrogatepass"), "<string>")
    if isinstance(source, str | os.PathLike):
        path = Path(os.fsdecode(source))
        return _from_file(path, is_onnx=path.suffix.lower() == ".onnx")
    if type(source).__name__ == "ModelProto":
        return _from_proto(source)
    if hasattr(getattr(source, "operation", None), "write_bytecode"):
        # A copy leaves the caller's module as it is, and works for any build of the bindings.
        stream = io.BytesIO()
        source.operation.write_bytecode(stream)  # type: ignore[attr-defined]
        return Model(stream.getvalue(), "<module>", module=source)
    raise Error(
        f"cannot compile a {type(source).__name__}: "
        "give a path, MLIR text, an MLIR module or an onnx.ModelProto"
    )


def open_onnx(path: Path) -> Model:
    """A file that is known to be ONNX, whatever its name."""
    return _from_file(path, is_onnx=True)


def _is_mlir_text(source: str) -> bool:
    return "\n" in source or ("{" in source and not os.path.exists(source))  # noqa: PTH110


def _from_file(path: Path, is_onnx: bool) -> Model:
    if "\0" in str(path):
        raise Error(f"cannot read the file {str(path)!r}: its name has a null character")
    files.protect(path, "model")
    try:
        with path.open("rb") as stream:
            contents = (model_files.read_onnx if is_onnx else model_files.read_mlir)(stream)
    except Error as problem:
        raise Error(problem.message, str(path)) from None
    except (OSError, ValueError) as problem:
        reason = getattr(problem, "strerror", None) or problem
        raise Error(
            f"cannot read the {'model' if is_onnx else 'file'}: {reason}", str(path)
        ) from None
    return Model(contents, str(path), is_onnx, path)


def _from_proto(proto: Any) -> Model:
    from google.protobuf.message import EncodeError  # type: ignore[import-untyped]

    try:
        return Model(proto.SerializeToString(deterministic=True), "<model>", is_onnx=True)
    except (EncodeError, ValueError):
        return Model(b"", "<model>", is_onnx=True, oversized=proto)
