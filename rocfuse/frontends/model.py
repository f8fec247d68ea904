"""Whatever `rocfuse.compile` is given, as bytes. This needs neither MLIR nor ONNX.

A model is read once. The cache hashes these bytes, the compiler reads the same ones, and the
weights of a Program are views of them.
"""

import hashlib
import io
import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rocfuse import model_files
from rocfuse.datatypes import Array
from rocfuse.errors import Error


@dataclass(frozen=True)
class Extent:
    """Bytes of a file of weights, which is named as the model names it."""

    file: str
    offset: int
    size: int


@dataclass(frozen=True, eq=False)
class Model:
    contents: bytes = field(repr=False)
    """MLIR text or bytecode, or an ONNX file."""
    name: str
    """For messages."""
    is_onnx: bool = False
    path: Path | None = None
    oversized: Any = field(default=None, repr=False)
    """In place of the contents, a ModelProto that is too large to serialise."""
    module: Any = field(default=None, repr=False)
    """The caller's module, whose bytecode the contents are."""
    extents: dict[Extent, Array] = field(default_factory=dict, repr=False)
    """All that has been read from files of weights so far."""
    named: set[str] = field(default_factory=set, repr=False)
    """Every file of weights that it names, read or not. Its reader fills this in."""
    _stamps: dict[str, object] = field(default_factory=dict, repr=False)

    @property
    def folder(self) -> Path | None:
        """Where its files of weights are."""
        return None if self.path is None else self.path.parent

    @property
    def files(self) -> list[Path]:
        """Its own, and those that it names."""
        if self.path is None:
            return []
        return [self.path, *(self.path.parent / name for name in self.named)]

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.contents).hexdigest()

    def afresh(self) -> "Model":
        """The same contents, with no file of weights read yet."""
        return replace(self, extents={}, named=set(), _stamps={})

    def map(self, extent: Extent) -> Array:
        """The model must be a file. An Error's message is a clause, to follow the file's name."""
        assert self.path is not None
        if extent not in self.extents:
            # A download cache links both an ONNX model and its data to files in a second folder.
            linked = [Path(os.path.realpath(self.path)).parent] if self.is_onnx else []
            folders = [self.path.parent, *linked]
            self.note(
                extent, model_files.map_weights(extent.file, folders, extent.offset, extent.size)
            )
        return self.extents[extent]

    def note(self, extent: Extent, array: Array) -> None:
        """Says that the compiler depends on `extent`, which it has mapped as `array`."""
        self.extents[extent] = array
        self._stamps.setdefault(extent.file, self._stamp(extent.file))

    @property
    def has_changed(self) -> bool:
        """Whether a file of weights was written to since it was mapped."""
        return any(self._stamp(file) != stamp for file, stamp in self._stamps.items())

    def _stamp(self, file: str) -> object:
        try:
            status = Path(self.folder or "", file).stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_ctime_ns


def open_model(source: object) -> Model:
    if isinstance(source, Model):
        return source
    if isinstance(source, str) and _is_mlir_text(source):
        return Model(source.encode(errors="surrogatepass"), "<string>")
    if isinstance(source, str | os.PathLike):
        return _from_file(Path(os.fsdecode(source)))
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


def _is_mlir_text(source: str) -> bool:
    return "\n" in source or ("{" in source and not os.path.exists(source))  # noqa: PTH110


def _from_file(path: Path) -> Model:
    if "\0" in str(path):
        raise Error(f"cannot read the file {str(path)!r}: its name has a null character")
    is_onnx = path.suffix.lower() == ".onnx"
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
